"""The checkpoint behind `BRANCH_FROM`, and the recipes that a run takes over from the steps before it."""

import contextlib
import logging
import os
from dataclasses import replace
from pathlib import Path

from llm_quant.checkpoints import stored
from llm_quant.config import RunConfig
from llm_quant.errors import InputError, prefixing
from llm_quant.precision.recipes.storage import with_stored_definitions
from llm_quant.runs.branch import Trunk
from llm_quant.runs.folder import RunFolder
from llm_quant.runs.identity import BRANCH
from llm_quant.runs.metadata import Metadata, StoredBranch
from llm_quant.runs.resume import read_continuable
from logging_hooks import redact

logger = logging.getLogger(__name__)


def open_branch_from(config: RunConfig, out: Path | None) -> Trunk | None:
    """Open the trunk, unless the branch has a checkpoint of its own: the trunk may have gone since."""
    if config.branch_from is None:
        return None
    path = Path(config.branch_from)
    if out is not None and stored.list_checkpoints(RunFolder(out).checkpoints):
        _check_same_trunk(path, RunFolder(out))
        return None
    with prefixing(f"BRANCH_FROM {path}"):
        checkpoint = _checkpoint_in(path)
        folder = RunFolder(checkpoint.path.resolve().parents[1])
        if (metadata := read_continuable(folder)) is None:
            raise InputError("a checkpoint must lie in its run's folder, whose config.json a branch needs.")
        return Trunk(folder, metadata, checkpoint.path, checkpoint.step)


def _checkpoint_in(path: Path) -> stored.Checkpoint:
    """Open the checkpoint that `path` names. Its files are verified once the ranks can share that work."""
    is_checkpoint = (path / stored.MANIFEST).exists()
    found = [path] if is_checkpoint else stored.list_checkpoints(RunFolder(path).checkpoints)
    if not found:
        raise InputError("there is no checkpoint. Name a run's folder, or one of those in its checkpoints/.")
    try:
        return stored.Checkpoint(found[0])
    except stored.Damaged as damage:
        raise InputError(f"{found[0]} is damaged: {damage}. Name another checkpoint.") from None


def _check_same_trunk(path: Path, folder: RunFolder) -> None:
    metadata, found = read_continuable(folder), None
    began_from = metadata["branch"]["trunk_id"] if metadata and "branch" in metadata else None
    with contextlib.suppress(InputError):
        found = _checkpoint_in(path).manifest["wandb_id"]
    if began_from and found and found != began_from:
        raise InputError(
            f"BRANCH_FROM {path} now holds another run than the one that {folder.path} branched from. "
            "Name that where it is now, or choose another --out."
        )


def trunk_name(config: RunConfig, metadata: Metadata | None) -> str | None:
    """Return BRANCH_FROM for the run's identity, which keeps the first name of a trunk that has moved."""
    if config.branch_from is None or metadata is None or "branch" not in metadata:
        return config.branch_from
    first = metadata["identity"][BRANCH]
    last = os.path.expanduser(metadata["settings"].get(BRANCH, ""))  # noqa: PTH111 - Path would respell it
    is_as_last_time = redact({BRANCH: config.branch_from}) == {BRANCH: last}
    is_same = is_as_last_time or _is_same_place(Path(config.branch_from), Path(first), metadata["branch"])
    return first if is_same else config.branch_from


def _is_same_place(path: Path, first: Path, branch: StoredBranch) -> bool:
    """Return whether `path` names the trunk and step that `first` did. The checkpoint may be gone."""
    step = stored.folder_name(branch["step"])
    if path.name == step:
        folder = path.resolve().parents[1]
    elif first.name != step:  # each names a run, for its latest checkpoint
        folder = path
    else:
        latest = stored.list_checkpoints(RunFolder(path).checkpoints)[:1]
        return any(_is_same_place(each, first, branch) for each in latest if each.name == step)
    with contextlib.suppress(InputError):
        metadata = RunFolder(folder).read_metadata()
        return metadata is not None and metadata.get("wandb_id") == branch["trunk_id"]
    return False


def keep_definitions(config: RunConfig, metadata: Metadata) -> RunConfig:
    """Keep the definitions of built-in recipes that the run began with, so it does not change midway."""
    kept = with_stored_definitions(config.quantization, metadata["identity"].get("quantization") or {})
    changed = [each for key, each in kept.items() if each is not config.quantization[key]]
    if changed:
        names = " and ".join(dict.fromkeys(getattr(each, "name", "") for each in changed))
        logger.warning(
            f"This run began under an earlier definition of {names}, and keeps it. New runs, and the "
            "entries of a quantization_schedule, get the published recipe: see CHANGELOG.md."
        )
    return replace(config, quantization=kept)
