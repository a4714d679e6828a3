"""A checkpoint on disk, read for any layout. docs/checkpoints.md gives the format."""

import contextlib
import functools
import hashlib
import json
import logging
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from llm_quant.errors import InputError, check_format
from llm_quant.models.mapped import TensorFile
from llm_quant.models.regions import Region
from llm_quant.precision import Quantizer
from llm_quant.precision.recipes.storage import quantizer_from_json
from llm_quant.precision.weights.tensor import StoredWeight

logger = logging.getLogger(__name__)

FORMAT = 3
MANIFEST = "checkpoint.json"
IS_A_BASE = "base-of-adapters"  # an empty file, which keeps the run from deleting this checkpoint
PARTS = ("codes", "scales")  # of a stored weight


class Damaged(Exception):
    pass


def folder_name(step: int) -> str:
    return f"step-{step:08}"


def file_name(kind: str, rank: int) -> str:
    return f"{kind}-{rank:05}.safetensors"


def list_checkpoints(folder: Path) -> list[Path]:
    """Return the complete checkpoints in a folder, newest first."""
    found = (path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name))
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")), reverse=True)


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def manifest_digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def as_it_is_read(manifest: dict[str, Any]) -> dict[str, Any]:
    """Turn `nan` and `inf`, which JSON holds as text, back into numbers. An optimizer's bound may be one."""
    return manifest | {key: _numbers(manifest[key]) for key in ("optimizer", "parameters") if key in manifest}


def _numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_numbers(each) for each in value]
    return float(value) if value in ("nan", "inf", "-inf") else value


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.manifest = as_it_is_read(json.loads((path / MANIFEST).read_bytes()))
            is_intact = self.manifest.pop("sha256") == manifest_digest(self.manifest)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            is_intact = False
        if not is_intact:
            raise Damaged(f"{MANIFEST} is missing or was changed")
        check_format(path, self.manifest["format"], FORMAT)
        self.step: int = self.manifest["step"]
        self._open = functools.cache(lambda kind, rank: TensorFile(path / file_name(kind, rank)))

    def _pieces(self, name: str) -> list[tuple[Region, dict[str, Any]]]:
        return [(Region.from_json(piece["region"]), piece) for piece in self.manifest["parameters"][name]]

    @functools.cached_property
    def quantizer(self) -> Quantizer | None:
        """The run's `STORED_WEIGHTS`."""
        pieces = (piece for each in self.manifest["parameters"].values() for piece in each)
        return next((quantizer_from_json(piece["stored"]) for piece in pieces if "stored" in piece), None)

    def stored_weight(self, name: str) -> StoredWeight | None:
        """Return a parameter that was saved as codes and scales, to be decoded to fp32; else None."""
        pieces = sorted(self._pieces(name), key=lambda each: each[0].flat)  # they are ranges of rows
        if "stored" not in pieces[0][1] or self.quantizer is None:
            return None
        files, region = [self._open("weights", piece["rank"]) for _, piece in pieces], pieces[0][0]
        codes, scales = (_stacked([file.read(f"{name}/{part}") for file in files]) for part in PARTS)
        return StoredWeight(codes, scales, self.quantizer, region.shape, torch.float32, region.transposed)

    def weight(self, name: str, shape: torch.Size | None = None) -> torch.Tensor:
        """Return a whole parameter, in the dtype it was trained in, or as its `stored_weight`."""
        if (stored := self.stored_weight(name)) is not None:
            return stored
        files = [(region, self._open("weights", piece["rank"])) for region, piece in self._pieces(name)]
        return _joined([(region, file.read(name)) for region, file in files])

    def exact_weight(self, name: str, shape: torch.Size | None = None) -> torch.Tensor:
        """Return a parameter's fp32 master copy, or the parameter itself if it has none."""
        pieces = self._pieces(name)
        if not all("master" in piece["state_tensors"] for _, piece in pieces):
            return self.weight(name)
        files = [(region, self._open("optimizer", piece["rank"])) for region, piece in pieces]
        return _joined([(region, file.read(f"{name}/master")) for region, file in files])

    def optimizer_state(self, name: str, wanted: Region, unpack: Callable[[dict], dict]) -> dict[str, Any]:
        """Return a shard's state: as it was saved if that shard was, and else cut from the whole state."""
        pieces = self._pieces(name)
        for region, piece in pieces:
            if region == wanted:
                return self._state(name, piece)
        states = [(region, unpack(self._state(name, piece))) for region, piece in pieces]
        return {
            key: wanted.take(_joined([(region, state[key]) for region, state in states])).clone()
            if torch.is_tensor(value) and value.dim()
            else value
            for key, value in states[0][1].items()
        }

    def _state(self, name: str, piece: dict[str, Any]) -> dict[str, Any]:
        file = self._open("optimizer", piece["rank"])
        tensors = {key: file.read(f"{name}/{key}").clone() for key in piece["state_tensors"]}
        return {**piece["state"], **tensors}


def _stacked(rows: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([each.view(torch.uint8) for each in rows]).view(rows[0].dtype)  # fp8 has no `cat`


def _joined(parts: list[tuple[Region, torch.Tensor]]) -> torch.Tensor:
    whole = torch.empty(parts[0][0].shape, dtype=parts[0][1].dtype)
    for region, values in parts:
        region.put(whole, values)
    return whole


def newest_whole(
    folder: Path, find_damage: Callable[[Path], str | None]
) -> tuple[Checkpoint | None, list[Path]]:
    """Return the newest checkpoint without damage, and the newer ones that have some."""
    damaged: dict[Path, str] = {}
    for path in list_checkpoints(folder):
        if damage := find_damage(path):
            damaged[path] = f"{path} is damaged: {damage}."
            continue
        for message in damaged.values():
            logger.warning(f"{message} Falling back to {path.name}.")
        return Checkpoint(path), list(damaged)
    if damaged:
        raise InputError(
            f"{' '.join(damaged.values())} There is no earlier one. Restore a copy, or start a new run."
        )
    return None, []


def newest_manifest(trunk: Path | None, run: Path | None) -> Checkpoint | None:
    """Open the checkpoint that a run goes on from, its trunk's or its own, without verifying its files."""
    for path in [trunk] if trunk else list_checkpoints(run / "checkpoints") if run else []:
        with contextlib.suppress(Damaged):
            return Checkpoint(path)
    return None


def damage_in(path: Path, choose: Callable[[list[str]], Iterable[str]]) -> str | None:
    """Say what is wrong with the manifest, or with the files that `choose` picks, if anything is."""
    try:
        digests = Checkpoint(path).manifest["files"]
    except Damaged as damage:
        return str(damage)
    for name in choose(list(digests)):
        try:
            if file_digest(path / name) != digests[name]:
                return f"{name} does not match its checksum"
        except FileNotFoundError:
            return f"{name} is missing"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
    return None
