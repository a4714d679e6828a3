"""Write a running job's state as a checkpoint, and put one back. Every rank takes part in both."""

import dataclasses
import functools
import shutil
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from llm_quant.checkpoints import stored
from llm_quant.checkpoints.stored import Checkpoint
from llm_quant.colossal.optimizer import QuantOptimizer
from llm_quant.colossal.world import World, gather
from llm_quant.errors import InputError, RunError
from llm_quant.precision.layers.adapters import is_adapter
from llm_quant.precision.recipes.storage import to_json
from llm_quant.precision.weights.tensor import StoredWeight, dense
from llm_quant.runs.folder import RunFolder, sync, write_json
from llm_quant.serving.folder import save_tensors
from logging_hooks import strict_json

_PARTIAL = "partial"


def save_checkpoint(
    folder: RunFolder,
    world: World,
    optimizer: QuantOptimizer,
    step: int,
    about: dict[str, Any],
    keep: int,
    spared: Collection[int] = (),
) -> None:
    """Save a checkpoint, which appears by one rename once it is on the disk, and then delete older ones.

    Those of the `spared` steps stay, as do the bases of adapters. They do not count towards `keep`.
    """
    # A name for each step: over NFS, another host may still take an old name for the folder it became.
    partial = folder.checkpoints / f"{_PARTIAL}-{step}"
    try:
        if world.rank == 0:
            for unfinished in folder.checkpoints.glob(f"{_PARTIAL}*"):
                shutil.rmtree(unfinished, ignore_errors=True)
            partial.mkdir(parents=True)
        gather(None)
        try:
            own: Any = _write_shards(partial, world.rank, optimizer, "lora" in about)
        except (OSError, SafetensorError) as error:
            own = OSError(getattr(error, "strerror", None) or str(error))
        written = gather(own)  # so that no rank still writes when a failed attempt is removed
        for outcome in written:
            if isinstance(outcome, OSError):
                raise outcome
        if world.rank == 0:
            groups = [_group_values(group) for group in optimizer.param_groups]
            state = {"counters": optimizer.counters(), "param_groups": groups}
            _commit(folder, partial, step, {**about, "optimizer": state}, written)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        earlier = stored.list_checkpoints(folder.checkpoints)
        raise RunError(
            f"The checkpoint of step {step} could not be written to {folder.checkpoints}: "
            f"{error.strerror or error}. {f'{earlier[0].name} is whole. ' if earlier else ''}"
            "Make room, and run the same command again."
        ) from None
    if world.rank == 0:
        names = {stored.folder_name(each) for each in spared}
        others = [path for path in stored.list_checkpoints(folder.checkpoints) if path.name not in names]
        for old in [path for path in others if not (path / stored.IS_A_BASE).exists()][keep:]:
            shutil.rmtree(old.rename(partial))  # never half there under its own name
    gather(None)


def _write_shards(
    partial: Path, rank: int, optimizer: QuantOptimizer, only_adapters: bool
) -> tuple[dict, dict]:
    """Write this rank's files, and return their checksums and what they hold of each parameter."""
    tensors: dict[str, dict[str, torch.Tensor]] = {"weights": {}, "optimizer": {}}
    pieces = {}
    optimizer.partition.take_edits()
    for shard in optimizer.partition.shards:
        if not shard.owned or not shard.region.size or (only_adapters and not is_adapter(shard.name)):
            continue
        state = optimizer.optim.export_state(shard.values)
        keys = [key for key, value in state.items() if torch.is_tensor(value)]
        tensors["optimizer"].update({f"{shard.name}/{key}": state[key] for key in keys})
        pieces[shard.name] = {
            "rank": rank,
            "region": dataclasses.asdict(shard.region),
            "state": _plain_values(state),
            "state_tensors": keys,
            "frozen": not shard.param.requires_grad,
        }
        if isinstance(values := shard.values, StoredWeight):
            pieces[shard.name]["stored"] = to_json(values.quantizer)
            tensors["weights"].update({f"{shard.name}/{key}": getattr(values, key) for key in stored.PARTS})
        else:
            tensors["weights"][shard.name] = values.detach()
    files = {}
    for kind, content in tensors.items() if pieces else ():
        path = partial / stored.file_name(kind, rank)
        save_tensors(path, content, content.items())
        sync(path)
        files[path.name] = stored.file_digest(path)
    return files, pieces


def _plain_values(values: dict[str, Any]) -> dict[str, Any]:
    """Return the numbers that an optimizer keeps beside its tensors, but for the schedule's `lr`."""
    return {key: each for key, each in values.items() if isinstance(each, int | float | None) and key != "lr"}


def _group_values(group: dict[str, Any]) -> dict[str, Any]:
    """Return a parameter group's numbers and its betas, which a hook may have changed."""
    betas = {"betas": [float(beta) for beta in group["betas"]]} if group.get("betas") else {}
    return {**_plain_values(group), **betas}


def _commit(
    folder: RunFolder, partial: Path, step: int, about: dict[str, Any], written: list[tuple[dict, dict]]
) -> None:
    files, parameters = {}, defaultdict(list)
    for own_files, pieces in written:
        files.update(own_files)
        for name, piece in pieces.items():
            parameters[name].append(piece)
    manifest = {"format": stored.FORMAT, "step": step, **about, "files": files, "parameters": parameters}
    manifest = stored.as_it_is_read(strict_json(manifest))
    write_json(partial / stored.MANIFEST, {"sha256": stored.manifest_digest(manifest), **manifest})
    sync(partial)
    if folder.metrics_file.exists():
        sync(folder.metrics_file)  # or a power cut could leave it behind the checkpoint
    partial.rename(folder.checkpoints / stored.folder_name(step))
    sync(folder.checkpoints)


def find_checkpoint(folder: RunFolder, world: World) -> Checkpoint | None:
    """Return the newest whole checkpoint, and rename the damaged ones after it."""
    checkpoint, damaged = stored.newest_whole(folder.checkpoints, functools.partial(_find_damage, world))
    for path in damaged if world.rank == 0 else ():
        aside = path.with_suffix(".damaged")
        shutil.rmtree(aside, ignore_errors=True)
        path.rename(aside)
    return checkpoint


def verified(path: Path, world: World) -> Checkpoint:
    if damage := _find_damage(world, path):
        raise InputError(f"{path} is damaged: {damage}. Name another checkpoint.")
    return Checkpoint(path)


def _find_damage(world: World, path: Path) -> str | None:
    """Verify a checkpoint's files, shared out among the ranks, and return the first fault."""
    own = stored.damage_in(path, lambda files: files[world.rank :: world.size])
    return next(filter(None, gather(own)), None)


def restore_optimizer(checkpoint: Checkpoint, optimizer: QuantOptimizer) -> None:
    saved = checkpoint.manifest["optimizer"]
    optimizer.load_counters(saved["counters"])
    for group, values in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        group.update({key: tuple(each) if key == "betas" else each for key, each in values.items()})
    unpack = optimizer.optim.unpack_state
    for shard in optimizer.partition.shards:
        if "lora" in checkpoint.manifest and not is_adapter(shard.name):
            continue
        # A hook may have frozen it, or thawed it, at a step that does not come again.
        if (frozen := checkpoint.manifest["parameters"][shard.name][0].get("frozen")) is not None:
            shard.param.requires_grad_(not frozen)
        if shard.region.size and (state := checkpoint.optimizer_state(shard.name, shard.region, unpack)):
            if "master" not in state and optimizer.optim.keeps_master(shard.values):  # in a branch
                exact = shard.region.take(dense(checkpoint.weight(shard.name)))
                state["master"] = exact.float().view(shard.values.shape)
            optimizer.optim.import_state(shard.values, state)
