"""Write a GGUF file, one tensor at a time."""

import collections
import contextlib
import dataclasses
import json
import logging
import math
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from llm_quant.errors import InputError, prefixing
from llm_quant.serving.fitting import Fitting
from llm_quant.serving.gguf import blocks
from llm_quant.serving.gguf.architectures import ROPE_FACTORS, Architecture
from llm_quant.serving.gguf.container import OWN_FORMAT, OWN_KEY
from llm_quant.serving.gguf.key_biases import without_idle_key_biases
from llm_quant.serving.gguf.vocabulary import Vocabulary
from llm_quant.serving.tensors import Coded, Entry, Served, narrowed

logger = logging.getLogger(__name__)


class _Export:
    """What a file will hold. Making it reads no tensor, and refuses what llama.cpp cannot serve."""

    def __init__(self, served: Served) -> None:
        self.served = served
        self.architecture = Architecture(served.config)
        names, listed = self.architecture.tensor_names(), dict(served.tensors)
        if served.tied_head and not self.architecture.family.ties_head:
            listed.update([served.tied_head])
        self.entries: dict[str, Entry] = {}
        self.coded: dict[str, Type] = {}
        for theirs, entry in listed.items():
            if theirs not in names:
                raise InputError(f"llama.cpp has no place for its {theirs}. Export it without --format.")
            self.entries[names[theirs]] = entry
            if entry.recipe is not None:
                with prefixing(theirs):
                    self.coded[names[theirs]] = blocks.type_for(entry.recipe, entry.shape[1])
        if (factors := self.architecture.rope_factors()) is not None:
            self.entries[ROPE_FACTORS] = Entry(factors.shape, lambda: factors)
        self.vocabulary = Vocabulary(served.tokenizer, served.config["vocab_size"])

    def types(self) -> dict[str, Type]:
        """Return each tensor's type. llama.cpp takes norms and biases only in F32."""
        matrices = {name: entry for name, entry in self.entries.items() if len(entry.shape) == 2}
        wide = blocks.WIDE[dataclasses.replace(self.served, tensors=matrices).wide_dtype()]
        return {name: self.coded.get(name, wide if name in matrices else Type.F32) for name in self.entries}

    def write_header(self, writer: gguf.GGUFWriter, types: dict[str, Type]) -> None:
        weights: collections.Counter[Type] = collections.Counter()
        for name, entry in self.entries.items():
            size = blocks.size_in_bytes(types[name], entry.shape)
            writer.add_tensor_info(name, entry.shape, np.dtype(np.float32), size, types[name])
            if name.startswith("blk."):
                weights[types[name]] += math.prod(entry.shape)
        ((usual, _),) = weights.most_common(1)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if usual == Type.F32 else f"MOSTLY_{usual.name}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self.architecture.describe(writer)
        self.vocabulary.describe(writer)
        own = {"config": self.served.config, "window": self.served.window}
        own.update(format=OWN_FORMAT, tokenizer=self.vocabulary.remainder())
        writer.add_string(OWN_KEY, json.dumps(own, separators=(",", ":")))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

    def encode(self, name: str, kind: Type, fitting: Fitting) -> np.ndarray:
        value, order = self.entries[name].read(), self.architecture.row_order(name)
        if isinstance(value, Coded):
            value = value if order is None else value.take_rows(order)
            return blocks.pack(kind, fitting.fit(value, blocks.block_size(kind), torch.float16))
        value = narrowed(name, value if order is None else value[order], blocks.DTYPES[kind])
        return value.contiguous().view(torch.uint8).numpy()


def refusal(served: Served) -> str | None:
    try:
        _Export(served)
    except InputError as error:
        return str(error)
    return None


def file_size(served: Served) -> int:
    """Return the bytes that `write` would write. It reads wide matrices only if `served.dtype` is not set."""
    export = _Export(served)
    types = export.types()
    with tempfile.TemporaryDirectory() as folder:
        with _opened(export, Path(folder, "header")) as writer:
            export.write_header(writer, types)
        sizes = [Path(folder, "header").stat().st_size]
    sizes += [blocks.size_in_bytes(types[name], entry.shape) for name, entry in export.entries.items()]
    return sum(gguf.GGUFWriter.ggml_pad(size, gguf.GGUF_DEFAULT_ALIGNMENT) for size in sizes)


def write(served: Served, path: Path) -> None:
    export, fitting = _Export(served), Fitting()
    export.entries = without_idle_key_biases(export.entries, export.architecture)
    types = export.types()
    with _opened(export, path) as writer:
        export.write_header(writer, types)
        for name, kind in types.items():
            writer.write_tensor_data(export.encode(name, kind, fitting))
    fitting.report()
    for difference in (*export.architecture.differences(), *export.vocabulary.differences()):
        logger.warning(difference)
    recipes = {(each, kind) for name, kind in export.coded.items() if (each := export.entries[name].recipe)}
    for recipe, kind in sorted(recipes, key=lambda pair: (pair[0].name, pair[1])):
        if recipe.server != "gguf":
            logger.info(f"The codes of {recipe.name} are stored as {kind.name}.")
        if recipe.activations is not None:
            logger.warning(f"llama.cpp rounds activations by its own rule, and not as {recipe.name} did.")


def _opened(export: _Export, path: Path) -> "contextlib.closing[gguf.GGUFWriter]":
    return contextlib.closing(gguf.GGUFWriter(path, export.architecture.family.name))
