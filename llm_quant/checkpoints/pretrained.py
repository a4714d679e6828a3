"""Open trained weights, from a run, a checkpoint, a Hugging Face folder, an export or the hub."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from llm_quant.checkpoints import stored
from llm_quant.checkpoints.adapters import with_adapters_merged
from llm_quant.checkpoints.base import find_base
from llm_quant.checkpoints.codes import codes_reader, served_recipes
from llm_quant.checkpoints.earlier_reach import with_earlier_reach
from llm_quant.checkpoints.source import Pretrained
from llm_quant.data import RULES
from llm_quant.errors import InputError, check_format, prefixing
from llm_quant.models import folders
from llm_quant.models.mapped import TensorFile
from llm_quant.models.stored import read_spec, read_transformers
from llm_quant.precision import QuantizedTensor, Quantizer
from llm_quant.precision.layers.expert_weights import ExpertWeights
from llm_quant.precision.layers.store import store_weights
from llm_quant.precision.recipes import storage
from llm_quant.precision.weights.tensor import dense
from llm_quant.runs.folder import RunFolder
from llm_quant.runs.state import read_state
from llm_quant.runs.upgrade import stored_data_rules
from llm_quant.serving.formats import COMPRESSED_TENSORS, GGUF, serving_format
from llm_quant.serving.tensors import Codes, check_shapes, wide_readers

logger = logging.getLogger(__name__)

PACKED_FILE, PACKED_FORMAT = "packed.safetensors", 1
_TOLD = {
    "finished": "finished at",
    "stopped": "was stopped at",
    "diverged": "diverged at",
    "failed": "failed after",
    "killed": "was killed after",
    "running": "is still going, at",
}


def open_pretrained(name: str, key: str = "MODEL", model_type: Any = None) -> Pretrained:
    """Open trained weights. A folder of transformers is read as the config's `model.type`, if given."""
    path = Path(name)
    with prefixing(f"{key} {name}", SafetensorError):
        if (path / "checkpoints").is_dir() or (path / stored.MANIFEST).exists():
            return _from_run(name, path)
        if path.suffix.lower() == ".gguf" and not path.is_dir():
            if not path.expanduser().exists():
                raise InputError("there is no such file.")
            return _from_served(name, GGUF, path.expanduser(), model_type)
        return _from_folder(name, folders.find_config(name), model_type)


def _from_folder(name: str, path: Path, model_type: Any) -> Pretrained:
    """Open an exported model. Its files have no checksums, so they are checked against each other."""
    config = folders.read_config(path)
    if "imported" in config:
        raise InputError("it is an imported log, which has no weights.")
    if "run_folder_format" in config:
        raise InputError("this run has no checkpoint yet.")
    quantized = config.get("quantization_config")
    if isinstance(quantized, dict) and quantized.get("quant_method") == COMPRESSED_TENSORS:
        return _from_served(name, COMPRESSED_TENSORS, folders.find_weights(name), model_type)
    try:
        if (path / PACKED_FILE).exists():
            source = _from_packed(name, path, config)
        else:
            spec, read, window = read_transformers(name, config, model_type)
            window = config.get("trained_seq_length", window)
            source = Pretrained(name, "transformers", spec, read, folders.tokenizer_source(name), window)
        for key, shape in source.spec.shapes().items():
            if (found := source.read(key).shape) != shape:
                raise InputError(f"{key} has shape {list(found)}, and its config.json says {list(shape)}.")
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(f"its config.json does not describe its weights ({error!r}).") from None
    return _with_checked_window(source)


def _with_checked_window(source: Pretrained) -> Pretrained:
    if type(source.window) is not int or not 2 <= source.window <= source.spec.max_position_embeddings:
        raise InputError(f"its config.json gives a sequence length of {source.window!r}, which cannot be.")
    return source


def _from_served(name: str, format_name: str, path: Path, model_type: Any) -> Pretrained:
    served = serving_format(format_name).read(path)
    spec, read, window = read_transformers(name, served.config, model_type, wide_readers(served))
    check_shapes(served, spec)
    codes = Codes(served, spec.skeleton())
    source = Pretrained(
        name,
        "served",
        spec,
        read,
        None if served.tokenizer else folders.tokenizer_source(name),
        served.window or window,
        codes.quantization(),
        rounded=codes,
        own_tokenizer=served.tokenizer,
    )
    return _with_checked_window(source)


def _from_run(name: str, path: Path) -> Pretrained:
    def find_damage(path: Path) -> str | None:
        return stored.damage_in(path, lambda names: [file for file in names if file.startswith("weights")])

    if (path / stored.MANIFEST).exists():
        if damage := find_damage(path):
            raise InputError(f"it is damaged: {damage}.")
        checkpoint: Any = stored.Checkpoint(path)
    elif (checkpoint := stored.newest_whole(path / "checkpoints", find_damage)[0]) is None:
        raise InputError("this run has no checkpoint yet.")
    about = checkpoint.manifest
    folder = RunFolder(checkpoint.path.resolve().parents[1])
    run = read_state(folder)
    state = run.name if run.name in _TOLD else None  # a checkpoint that was copied elsewhere has none
    if state != "finished" or run.step != checkpoint.step:
        outcome = f": its run {_TOLD[state]} step {run.step:,}" if state else ""
        step, planned = checkpoint.step, about["schedule"]["steps"]
        logger.warning(f"The weights of {name} are those of step {step:,} of {planned:,}{outcome}.")
    source = Pretrained(
        name,
        "run",
        read_spec(about["model"]),
        lambda name: dense(checkpoint.weight(name)),
        str(folder.tokenizer) if folder.tokenizer.exists() else about["tokenizer"],
        about["seq_length"],
        storage.quantization_from_json(about["quantization"]),
        checkpoint.step,
        state,
        about["optimizer"]["counters"].get("histories", {}),
        about["tokenizer"] if (stored_data_rules(folder) or RULES) < 3 else None,
    )
    if about["format"] < 3:
        source = replace(source, quantization=with_earlier_reach(source.quantization, source.spec))
    if "lora" in about:
        base = find_base(checkpoint, source.spec, open_pretrained)
        frozen = _with_stored(
            replace(source, read=lambda name: dense(base.held(name))), base.stored, base.codes
        )
        return with_adapters_merged(frozen, checkpoint, base)
    return _with_stored(source, checkpoint.quantizer, checkpoint.stored_weight)


def _with_stored(source: Pretrained, quantizer: Quantizer | None, read: Callable[[str], Any]) -> Pretrained:
    if quantizer is None:
        return source
    model = source.spec.skeleton()
    store_weights(model, quantizer)
    recipes = served_recipes(model, source.quantization, quantizer)
    codes = codes_reader(model, recipes, read)
    return replace(
        source, quantization=recipes, rounded=codes, stored=read, computed_with=source.quantization
    )


def _from_packed(name: str, path: Path, config: dict[str, Any]) -> Pretrained:
    check_format("it", config["packed_format"], PACKED_FORMAT)
    file = TensorFile(path / PACKED_FILE)

    def read(key: str) -> torch.Tensor:
        if key in experts.stacks and key not in file.names:  # its matrices were rounded one by one
            return experts.joined(key, read)
        if key not in config["packed"]:
            return file.read(key)
        codes, scales = (file.read(f"{key}/{part}") for part in ("codes", "scales"))
        weight = QuantizedTensor.from_export(codes, scales, config["packed"][key]).dequantize()
        return weight.T if config["packed"][key].get("transposed") else weight

    spec = read_spec(config["model"])
    experts = ExpertWeights(model := spec.skeleton())
    if model.head_names()[0] in {*config["packed"], *file.names}:  # rounded unlike the embedding
        spec = spec.untied()
    return Pretrained(name, "packed", spec, read, str(path), config["seq_length"])
