"""Trained weights, from a run, a checkpoint, a Hugging Face folder, a packed export or the hub."""

import contextlib
import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError, safe_open

from llm_quant.checkpoints import stored
from llm_quant.data import GPT2_TOKENIZER, Tokenizer, load_tokenizer
from llm_quant.errors import InputError
from llm_quant.models import GPTSpec
from llm_quant.models.gpt import convert
from llm_quant.models.protocol import Spec, head_names, skeleton, untied
from llm_quant.models.transformers import files
from llm_quant.models.transformers.spec import TransformersSpec
from llm_quant.precision import QuantizedTensor
from llm_quant.precision.recipes import storage
from llm_quant.precision.recipes.choices import Choice
from llm_quant.runs.folder import RunFolder
from logging_hooks.jsonl import iter_metrics

logger = logging.getLogger(__name__)

PACKED_FILE, PACKED_FORMAT = "packed.safetensors", 1
_LONGEST_DEFAULT_WINDOW = 2048  # some models have a hundred thousand positions, or no limit
_TOLD = {
    "finished": "finished at",
    "stopped": "was stopped at",
    "diverged": "diverged at",
    "failed": "failed after",
    "killed": "was killed after",
    "running": "is still going, at",
}

Reader = Callable[[str], torch.Tensor]


@dataclass(frozen=True)
class Pretrained:
    name: str
    kind: Literal["run", "packed", "transformers"]
    spec: Spec
    read: Reader  # a whole parameter, by the model's name for it
    tokenizer_source: str | None  # None: it came without one
    window: int  # the longest sequence it was trained on
    quantization: dict[str, Choice] = field(default_factory=dict)
    step: int | None = None  # of a run's checkpoint
    run_state: str | None = None  # what became of that run, if its folder is there
    caveat: str | None = None  # why these are not the weights that a run finished with
    is_rounded: bool = False  # stored as the values that a quantizer gave

    def digest(self) -> str:
        """Of the weights' values, whichever files hold them."""
        digest = hashlib.sha256()
        for name in sorted(shapes(self.spec)):
            digest.update(self.read(name).float().contiguous().numpy().data)
        return digest.hexdigest()[:16]

    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.tokenizer_source or GPT2_TOKENIZER)
        if tokenizer.vocab_size > self.spec.vocab_size:
            raise InputError(
                f"{self.name} has {self.spec.vocab_size:,} token ids, and the tokenizer {tokenizer.name} has "
                f"{tokenizer.vocab_size:,}. Save the model's own tokenizer into its folder."
            )
        if self.tokenizer_source is None:
            logger.warning(f"{self.name} holds no tokenizer, so GPT-2's is used.")
        return tokenizer

    def weight(self, name: str, shape: torch.Size) -> torch.Tensor:
        """For a model that may have a larger vocabulary and fewer positions."""
        value = self.read(name)
        if value.shape == shape or len(value) > shape[0]:
            return value[tuple(map(slice, shape))]
        # GPT-2's logits lie near -100, so rows of zeros would take all the probability.
        mean = value.float().mean(0).to(value.dtype)
        return torch.cat([value, mean.expand(shape[0] - len(value), *shape[1:])])


def open_pretrained(name: str, key: str = "MODEL", as_ours: bool | None = None) -> Pretrained:
    """`as_ours` says whether a transformers folder becomes our GPT. By default it does if it can."""
    path = Path(name)
    try:
        if (path / "checkpoints").is_dir() or (path / stored.MANIFEST).exists():
            source = _from_run(name, path)
            if source.caveat:
                logger.warning(source.caveat)
            return source
        return _from_folder(name, files.find_config(name), as_ours)
    except (InputError, SafetensorError) as error:
        raise InputError(f"{key} {name}: {error}") from None


def _from_folder(name: str, path: Path, as_ours: bool | None) -> Pretrained:
    """A run's files are checked by their hashes. These have none, so they are checked against each other."""
    config = _read_config(path)
    try:
        if (path / PACKED_FILE).exists():
            source = _from_packed(name, path, config)
        else:
            source = _from_transformers(name, config, as_ours)
        for key, shape in shapes(source.spec).items():
            if (found := source.read(key).shape) != shape:
                raise InputError(f"{key} has shape {list(found)}, and its config.json says {list(shape)}.")
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(f"its config.json does not describe its weights ({error!r}).") from None
    if type(source.window) is not int or not 2 <= source.window <= source.spec.max_position_embeddings:
        raise InputError(f"its config.json gives a sequence length of {source.window!r}, which cannot be.")
    return source


def shapes(spec: Spec) -> dict[str, torch.Size]:
    return {key: param.shape for key, param in skeleton(spec).named_parameters()}


def _read_spec(arguments: dict[str, Any]) -> Spec:
    if "config" in arguments:
        return TransformersSpec.from_stored(arguments)
    if arguments["activation"].startswith("custom"):
        raise InputError("its activation is a function of its config file, which stored weights cannot run.")
    return GPTSpec.from_arguments(**arguments)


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
    tokenizer = folder.tokenizer
    state, reached = _outcome(folder)
    caveat = None
    if state != "finished" or reached != checkpoint.step:
        outcome = f": its run {_TOLD[state]} step {reached:,}" if state else ""
        planned = about["schedule"]["steps"]
        caveat = f"The weights of {name} are those of step {checkpoint.step:,} of {planned:,}{outcome}."
    return Pretrained(
        name,
        "run",
        _read_spec(about["model"]),
        checkpoint.weight,
        str(tokenizer) if tokenizer.exists() else about["tokenizer"],
        about["seq_length"],
        storage.quantization_from_json(about["quantization"]),
        checkpoint.step,
        state,
        caveat,
    )


def _outcome(folder: RunFolder) -> tuple[str | None, int]:
    """The run's state and its last step. A checkpoint that was copied elsewhere has neither."""
    if not folder.config_file.exists():
        return None, 0
    summary = folder.read_summary() or {}
    if summary.get("status") in _TOLD and type(summary.get("steps")) is int:
        return summary["status"], summary["steps"]
    reached = max((row["step"] for row in iter_metrics(folder.metrics_file)), default=0)
    return "running" if folder.is_running() else "killed", reached


def _read_config(path: Path) -> dict[str, Any]:
    config = files.read_config(path)
    if "imported" in config:
        raise InputError("it is an imported log, which has no weights.")
    if "run_folder_format" in config:
        raise InputError("this run has no checkpoint yet.")
    return config


def _from_packed(name: str, path: Path, config: dict[str, Any]) -> Pretrained:
    if config["packed_format"] > PACKED_FORMAT:
        raise InputError(
            f"it has format {config['packed_format']}, from a newer llm-quant. Upgrade to open it."
        )
    file = safe_open(path / PACKED_FILE, "pt")

    def read(key: str) -> torch.Tensor:
        if key not in config["packed"]:
            return file.get_tensor(key)
        codes, scales = (file.get_tensor(f"{key}/{part}") for part in ("codes", "scales"))
        weight = QuantizedTensor.from_export(codes, scales, config["packed"][key]).dequantize()
        return weight.T if config["packed"][key].get("transposed") else weight

    spec = _read_spec(config["model"])
    if head_names(skeleton(spec))[0] in {*config["packed"], *file.keys()}:  # rounded unlike the embedding
        spec = untied(spec)
    return Pretrained(name, "packed", spec, read, str(path), config["seq_length"], is_rounded=True)


def _from_transformers(name: str, config: dict[str, Any], as_ours: bool | None) -> Pretrained:
    spec: Spec | None = None
    if as_ours:
        try:
            spec = convert.spec_from_transformers(config)
        except InputError as error:
            raise InputError(
                f'{error} To train it as it is, set model = dict(type="TransformersLM").'
            ) from None
    elif as_ours is None:
        with contextlib.suppress(InputError):
            spec = convert.spec_from_transformers(config)
    if isinstance(spec, GPTSpec):
        read, window = _converting(files.find_weights(name), spec), spec.max_position_embeddings
    else:
        spec = TransformersSpec.from_arguments({"architectures": None, **config})
        read = files.weight_reader(files.find_weights(name), skeleton(spec))
        window = min(spec.max_position_embeddings, _LONGEST_DEFAULT_WINDOW)
    window = config.get("trained_seq_length", window)
    return Pretrained(name, "transformers", spec, read, files.tokenizer_source(name), window)


def _converting(path: Path, spec: GPTSpec) -> Reader:
    readers = files.open_weights(path)
    keys = {key.removeprefix("transformer."): key for key in readers}  # OpenAI's files lack the prefix
    for key in (convert.transformers_name(name, spec) for name in shapes(spec)):
        if key.removeprefix("transformer.") not in keys:
            raise InputError(f"its weights lack {key}.")
    beyond = convert.transformers_name(f"blocks.{spec.depth}.", spec).removeprefix("transformer.")
    if any(key.startswith(beyond) for key in keys):
        raise InputError(f"its weights have more layers than the {spec.depth} of its config.json.")

    def read(key: str) -> torch.Tensor:
        key = keys[key.removeprefix("transformer.")]
        return readers[key](key)

    return lambda key: convert.weight_from_transformers(key, read, spec)
