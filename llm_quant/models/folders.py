"""Model folders as transformers saves them, on the disk or on the hub. No code in them is ever run."""

import json
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from llm_quant import hub
from llm_quant.errors import InputError

Readers = dict[str, Callable[[str], torch.Tensor]]  # by the name of a tensor, what reads it

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def read_config(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder if folder.is_file() else folder / "config.json").read_bytes()))
    except json.JSONDecodeError as error:
        raise InputError(f"its config.json is not JSON, at line {error.lineno}: {error.msg}.") from None
    except (OSError, ValueError, TypeError):
        raise InputError("it has no readable config.json. Give a run folder or a model folder.") from None


def tokenizer_source(name: str) -> str | None:
    """Where a model's own tokenizer is; None for a folder without one."""
    path = Path(name).expanduser()
    folder = path.parent if path.is_file() else path
    if not path.exists():
        return name
    return str(folder) if (folder / "tokenizer.json").exists() or (folder / "vocab.json").exists() else None


def find_config(name: str) -> Path:
    """The folder that a path or a hub name stands for. From the hub, only its config.json is fetched."""
    path = Path(name).expanduser()
    if path.exists():
        return path
    if not hub.is_name(name) or ("/" in name and path.parent.exists()):
        raise InputError("there is no such folder.")
    return _fetch(name, "config.json").parent


def find_weights(name: str) -> Path:
    """The same folder, with its weights."""
    if (path := Path(name).expanduser()).exists():
        return path
    found = _fetch(name, *(file + suffix for file in _WEIGHTS for suffix in ("", ".index.json")))
    if found.name.endswith(".index.json"):
        for part in _parts(found):
            _fetch(name, part)
    return found.parent


def _fetch(name: str, *files: str) -> Path:
    if found := hub.fetch(name, *files):
        return found
    raise InputError(f"it is no folder, and the hub has no model of that name with a {files[0]}.")


def _parts(index: Path) -> list[str]:
    try:
        return sorted({Path(part).name for part in json.loads(index.read_bytes())["weight_map"].values()})
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{index.name} does not list the files of its weights. Fetch it again.") from None


def _weight_files(folder: Path) -> list[Path]:
    """Those that transformers would read, and no copy that lies beside them."""
    for name in _WEIGHTS:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / part for part in _parts(index)]
    raise InputError(f"its {_WEIGHTS[0]} is missing, and it has no index of shards.")


def open_weights(folder: Path) -> Readers:
    readers: Readers = {}
    for file in _weight_files(folder):
        if not file.exists():
            raise InputError(f"its {file.name} is missing. Fetch it again.")
        try:
            if file.suffix == ".bin":
                tensors = torch.load(file, "cpu", weights_only=True)
                readers.update(dict.fromkeys(tensors, tensors.get))
            else:
                opened = safe_open(file, "pt")
                readers.update(dict.fromkeys(opened.keys(), opened.get_tensor))
        except (OSError, EOFError, RuntimeError, pickle.UnpicklingError, SafetensorError):
            raise InputError(f"{file.name} is cut off, or only a link to weights. Fetch it again.") from None
    return readers


def weight_reader(folder: Path, model: Any) -> Callable[[str], torch.Tensor]:
    """Reads the parameters of a `TransformersLM` by its names for them, after checking that all are there."""
    readers, prefix = open_weights(folder), f"{model.wrapped.base_model_prefix}."
    stored = {key.removeprefix(prefix): key for key in readers}  # a base model's files lack the prefix

    def find(*names: str) -> str | None:
        return next((stored[key] for name in names if (key := name.removeprefix(prefix)) in stored), None)

    aliases: dict[torch.Tensor, list[str]] = {}  # a tied weight is stored under any one of its names
    for name, param in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(param, []).append(name)
    keys = {}
    for names in aliases.values():
        if (key := find(*names)) is None:
            raise InputError(f"its weights lack {names[0]}.")
        keys[names[0]] = key
    beyond = f"{model.spec.anatomy.blocks}.{len(model.blocks)}.".removeprefix(prefix)
    if any(key.startswith(beyond) for key in stored):
        raise InputError(f"its weights have more layers than the {len(model.blocks)} of its config.json.")
    for name, value in model.stored_buffers().items():
        key = find(name)
        if key and not torch.allclose(readers[key](key).double(), value.double(), rtol=1e-2):
            raise InputError(f"its {name} was trained but is no parameter, so checkpoints would lose it.")
    return lambda name: readers[keys[name]](keys[name])
