"""Revisions: a part's rises when it is corrected, so that the same settings give other steps than before."""

import logging
import math
import re

from llm_quant.runs.metadata import Metadata, all_phases

logger = logging.getLogger(__name__)

OPTIMIZER_REVISION = "optimizer.revision"
PACKING_REVISION = "SAVED_ACTIVATIONS.revision"
COMPILING_REVISION = "COMPILE.revision"
MIXTURE_REVISION = "mixtures.revision"  # a recipe reached their routers, and no experts that share a tensor
# Where a run names no other.
REVISIONS = dict.fromkeys((OPTIMIZER_REVISION, PACKING_REVISION, COMPILING_REVISION, MIXTURE_REVISION), 1)


def revisions(metadata: Metadata, step: float = math.inf) -> dict[str, int]:
    """Return the revisions that did the steps up to `step`. Formats 1 and 2 get a 0 for each fault met."""
    if metadata["revisions"] is not None:
        return REVISIONS | metadata["revisions"]
    trunks = metadata["branch"]["before"] if "branch" in metadata else {}
    was_packed = metadata["identity"].get("SAVED_ACTIVATIONS") or trunks.get("SAVED_ACTIVATIONS")
    faults = {PACKING_REVISION: was_packed, COMPILING_REVISION: _lost_gradients(metadata, step)}
    is_mixture = re.search(r"experts': [1-9]", str(metadata["model"].get("config")))
    faults[MIXTURE_REVISION] = is_mixture and _had_recipes(metadata, step)
    return REVISIONS | {key: 0 for key in faults if faults[key]}


def _lost_gradients(metadata: Metadata, step: float) -> bool:
    """Return whether a layer with a recipe was compiled under torch 2.11, which gave it zero gradients."""
    if not str(metadata["versions"].get("torch")).startswith("2.11."):
        return False
    was_compiled = metadata["compile"] or any(each.get("COMPILE") for each in metadata["earlier_stages"])
    return was_compiled and _had_recipes(metadata, step)


def _had_recipes(metadata: Metadata, step: float) -> bool:
    begun = (phase for phase in all_phases(metadata) if phase["first_step"] <= step)
    return any(part["recipe"] for phase in begun for part in phase["precision"])


def corrected_since(earlier: Metadata, optimizer: str, revision: int, step: float = math.inf) -> str:
    """Name the parts that were corrected since the steps up to `step`, given today's optimizer."""
    now = REVISIONS | {OPTIMIZER_REVISION: revision}
    keys = (key for key, then in revisions(earlier, step).items() if then != now[key])
    return " and ".join(optimizer if key == OPTIMIZER_REVISION else key.partition(".")[0] for key in keys)


def warn_of_corrections(earlier: Metadata, now: Metadata, start: int) -> None:
    """Warn if the steps up to `start` were done by a part that has been corrected since."""
    if parts := corrected_since(earlier, now["optimizer"]["type"], revisions(now)[OPTIMIZER_REVISION], start):
        logger.warning(
            f"Steps 1 to {start:,} were done by an earlier version of {parts}, which has been corrected "
            "since (see CHANGELOG.md). Further steps use the corrected one, and `compare` keeps this run "
            "apart from new ones."
        )
    if not revisions(earlier, start)[COMPILING_REVISION]:
        logger.warning("Warning: the layers with a recipe got zero gradients in them. Train the run again.")
