"""The checkpoint behind `BRANCH_FROM`, and the recipes that a run takes over from the steps before it."""

import contextlib
import logging
from dataclasses import dataclass, replace
from pathlib import Path

from llm_quant.checkpoints import stored
from llm_quant.config import RunConfig
from llm_quant.errors import InputError
from llm_quant.precision.recipes.storage import with_stored_definitions
from llm_quant.runs.branch import Trunk
from llm_quant.runs.folder import RunFolder
from llm_quant.runs.resume import read_continuable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Branch:
    trunk: Trunk
    checkpoint: Path


def open_branch_from(config: RunConfig, out: Path | None) -> Branch | None:
    """None too for a branch with a checkpoint of its own, whose trunk may since have moved on or gone."""
    if config.branch_from is None:
        return None
    path = Path(config.branch_from)
    if out is not None and stored.list_checkpoints(RunFolder(out).checkpoints):
        _check_same_trunk(path, RunFolder(out))
        return None
    try:
        checkpoint = _checkpoint_in(path)
        folder = RunFolder(checkpoint.path.resolve().parents[1])
        return Branch(Trunk.of(folder, checkpoint.step), checkpoint.path)
    except InputError as error:
        raise InputError(f"BRANCH_FROM {path}: {error}") from None


def _checkpoint_in(path: Path) -> stored.Checkpoint:
    """Its files are verified once the ranks can share that work."""
    found = (
        [path] if (path / stored.MANIFEST).exists() else stored.list_checkpoints(RunFolder(path).checkpoints)
    )
    if not found:
        raise InputError("there is no checkpoint. Name a run's folder, or one of those in its checkpoints/.")
    try:
        return stored.Checkpoint(found[0])
    except stored.Damaged as damage:
        raise InputError(f"{found[0]} is damaged: {damage}. Name another checkpoint.") from None


def _check_same_trunk(path: Path, folder: RunFolder) -> None:
    began_from = ((read_continuable(folder) or {}).get("branch") or {}).get("trunk_id")
    found = None
    with contextlib.suppress(InputError):
        found = _checkpoint_in(path).manifest["wandb_id"]
    if began_from and found and found != began_from:
        raise InputError(
            f"BRANCH_FROM {path} now holds another run than the one that {folder.path} branched from. "
            "Restore that, or choose another --out."
        )


def keep_definitions(config: RunConfig, out: Path | None, branch: Branch | None) -> RunConfig:
    """A built-in recipe may have been corrected since a run began, and the run must not change midway."""
    metadata = None if out is None else read_continuable(RunFolder(out))
    metadata = metadata or (branch.trunk.metadata if branch else None)
    if metadata is None:
        return config
    kept = with_stored_definitions(config.quantization, metadata["identity"].get("quantization") or {})
    changed = [each for key, each in kept.items() if each is not config.quantization[key]]
    if changed:
        names = " and ".join(dict.fromkeys(getattr(each, "name", "") for each in changed))
        logger.warning(
            f"This run began under an earlier definition of {names}, and keeps it. New runs, and the "
            "entries of a quantization_schedule, get the published recipe: see CHANGELOG.md."
        )
    return replace(config, quantization=kept)
