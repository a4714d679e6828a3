"""Write trained weights as a folder: for transformers, or packed."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from llm_quant.checkpoints.generation import completed, names_end_of
from llm_quant.checkpoints.pretrained import PACKED_FILE, PACKED_FORMAT, Pretrained
from llm_quant.checkpoints.rounding import final_weights, stored_weights
from llm_quant.data import Tokenizer
from llm_quant.data.scratch import scratch_folder
from llm_quant.errors import Diverged, InputError, RunError, writing
from llm_quant.runs.folder import write_json

Contents = tuple[dict[str, Any], dict[str, torch.Tensor]]


def export(source: Pretrained, folder: Path, packed: bool = False) -> Path:
    """Export a model, and return the file of its weights. The folder appears only once it is complete."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists, and is not an empty folder. Remove it, or choose another.")
    tokenizer = source.tokenizer()
    tokenizer = tokenizer.with_generation(completed(tokenizer, source.spec))
    config, tensors = _packed(source) if packed else _for_transformers(source, tokenizer)
    if not all(value.isfinite().all() for value in map(source.read, source.spec.shapes())):
        raise Diverged(f"{source.name} has weights that are not finite. Export an earlier checkpoint.")
    file_name = PACKED_FILE if packed else "model.safetensors"
    with contextlib.ExitStack() as held:
        with writing(folder, "Choose another."):
            folder.parent.mkdir(parents=True, exist_ok=True)
            partial = held.enter_context(scratch_folder(folder.resolve().parent)) / "model"
        try:
            tokenizer.save(partial)
            write_json(partial / "config.json", config)
            save_file(tensors, partial / file_name, metadata={"format": "pt"})
            # safetensors ignores the umask, which would keep colleagues from reading the file.
            shutil.copymode(partial / "config.json", partial / file_name)
            partial.replace(folder.resolve())
        except (OSError, SafetensorError) as error:
            raise RunError(f"{folder} could not be written: {error}") from None
    return folder / file_name


def _for_transformers(source: Pretrained, tokenizer: Tokenizer) -> Contents:
    """Convert a model to transformers' files in fp32, which holds every dtype's values exactly."""
    model = source.spec.skeleton()
    head, stored_as = model.head_names()
    weights = {name: value.float().contiguous() for name, value in final_weights(source).items()}
    is_tied = head != stored_as and head not in weights
    config, tensors = model.to_transformers(weights)
    if not names_end_of(config, tokenizer):  # it has no ids, or those of another tokenizer
        if "eos_token_id" not in config:  # a model of transformers keeps its own, which it may compute with
            config["pad_token_id"] = tokenizer.generation.get("pad_token_id")
        config.update(bos_token_id=tokenizer.generation["bos_token_id"], eos_token_id=tokenizer.eos_id)
    config.update(tie_word_embeddings=is_tied, torch_dtype="float32", trained_seq_length=source.window)
    return config, tensors


def _packed(source: Pretrained) -> Contents:
    if source.kind != "run":
        raise InputError(f"--packed needs a run folder: {source.name} does not say how it was trained.")
    tensors, packed = {}, {}
    for name, value, rounding in stored_weights(source, every_recipe=True):
        if rounding is None:
            tensors[name] = value
        elif (kind := rounding.quantizer.format).is_integer and kind.largest < 128 and not rounding.rotation:
            rounded = rounding.quantizer.round(value.T.contiguous() if rounding.transposed else value)
            parts, packed[name] = rounded.pack(kind).to_export()
            if rounding.transposed:
                packed[name]["transposed"] = True
            tensors.update({f"{name}/{part}": tensor for part, tensor in parts.items()})
        else:
            tensors[name] = rounding.round(value)
    if not packed:
        raise InputError(
            f"{source.name} was not trained with integer weights (int8, int8_qat, int4_qat, ternary or "
            "bitnet), so there is nothing to pack. Leave out --packed."
        )
    about = {"model": source.spec.to_arguments(), "seq_length": source.window}
    return {"packed_format": PACKED_FORMAT, **about, "packed": packed}, tensors
