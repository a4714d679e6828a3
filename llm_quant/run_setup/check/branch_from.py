"""The checkpoint behind `BRANCH_FROM`, and the recipes that a run takes over from the steps before it."""

import contextlib
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from llm_quant.checkpoints import stored
from llm_quant.config import RunConfig
from llm_quant.errors import InputError
from llm_quant.precision.recipes.storage import with_stored_definitions
from llm_quant.runs.branch import Trunk
from llm_quant.runs.folder import RunFolder
from llm_quant.runs.identity import BRANCH
from llm_quant.runs.resume import read_continuable
from logging_hooks import redact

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
            "Name that where it is now, or choose another --out."
        )


def trunk_name(config: RunConfig, out: Path | None) -> str | None:
    """Returns BRANCH_FROM for the run's identity, which keeps the first name of a trunk that has moved."""
    if config.branch_from is None or out is None:
        return config.branch_from
    metadata = read_continuable(RunFolder(out))
    if metadata is None or "branch" not in metadata:
        return config.branch_from
    first = metadata["identity"][BRANCH]
    is_as_last_time = redact(config.values).get(BRANCH) == metadata["settings"].get(BRANCH)
    is_same = is_as_last_time or _is_same_place(Path(config.branch_from), Path(first), metadata["branch"])
    return first if is_same else config.branch_from


def _is_same_place(path: Path, first: Path, branch: dict[str, Any]) -> bool:
    """Whether `path` names the trunk and the step that `first` did. The checkpoint itself may be gone."""
    step = stored.folder_name(branch["step"])
    if path.name == step:
        folder = path.resolve().parents[1]
    elif first.name != step:  # each names a run, for its latest checkpoint
        folder = path
    else:
        latest = stored.list_checkpoints(RunFolder(path).checkpoints)[:1]
        return any(_is_same_place(each, first, branch) for each in latest if each.name == step)
    with contextlib.suppress(InputError):
        return (RunFolder(folder).read_metadata() or {}).get("wandb_id") == branch["trunk_id"]
    return False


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
