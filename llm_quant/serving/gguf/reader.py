"""Open a GGUF file as a model of transformers, with the codes and scales of the types that we train on."""

import functools
import json
from pathlib import Path

import gguf
import numpy as np
import torch

from llm_quant.errors import InputError, check_format, parsing
from llm_quant.serving.gguf import blocks, foreign
from llm_quant.serving.gguf.architectures import EMBEDDING, HEAD, ROPE_FACTORS, Architecture
from llm_quant.serving.gguf.container import OWN_FORMAT, OWN_KEY, Stored, open_container
from llm_quant.serving.gguf.vocabulary import read_tokenizer
from llm_quant.serving.tensors import Coded, Entry, Served, Value


def read(path: Path) -> Served:
    metadata, tensors = container = open_container(path)
    if metadata.get(gguf.Keys.Split.LLM_KV_SPLIT_COUNT, 0) not in (0, 1):
        raise InputError("it is one part of a model. Join the parts with `llama-gguf-split --merge`.")
    with parsing("it lacks settings or tensors of a whole model, or is damaged. Copy or export it again."):
        own = json.loads(metadata[OWN_KEY]) if OWN_KEY in metadata else foreign.describe(container)
        check_format("it", own.get("format", OWN_FORMAT), OWN_FORMAT)
        config = own["config"]
        architecture = Architecture(config)
        if architecture.depth > len(tensors):
            raise InputError(f"it has too few tensors for its {architecture.depth:,} blocks, so is damaged.")
        # A head that had to be written twice is tied still, unless llama-quantize rounded the two apart.
        if config["tie_word_embeddings"] and _is_same(tensors.get(HEAD), tensors[EMBEDDING]):
            del tensors[HEAD]
        config["tie_word_embeddings"] = HEAD not in tensors
        tensors.pop(ROPE_FACTORS, None)  # the config says the same
        names = {name: theirs for theirs, name in architecture.tensor_names().items()}
        if unknown := tensors.keys() - names.keys():
            raise InputError(f"it has a tensor {min(unknown)}, which transformers' model has no place for.")
        entries = {names[name]: _entry(name, stored, architecture) for name, stored in tensors.items()}
        tied_head = None if HEAD in tensors else (names[HEAD], entries[names[EMBEDDING]])
        tokenizer = read_tokenizer(str(path), metadata, own["tokenizer"])
        dtypes = frozenset(blocks.DTYPES.get(each.type, torch.float32) for each in tensors.values())
        return Served(config, entries, tokenizer, own["window"], None, dtypes, tied_head)


def _is_same(first: Stored | None, second: Stored) -> bool:
    return first is not None and first.type == second.type and np.array_equal(first.data, second.data)


def _entry(name: str, stored: Stored, architecture: Architecture) -> Entry:
    blocks.check_decodable(name, stored.type)
    order = architecture.row_order(name)
    if order is not None and len(order) != stored.shape[0]:
        raise InputError(f"its {name} has {stored.shape[0]:,} rows, and its settings say {len(order):,}.")
    read = functools.partial(_read, stored, None if order is None else order.argsort())
    layer = architecture.layer(name) if len(stored.shape) == 2 else None
    return Entry(torch.Size(stored.shape), read, blocks.CODED.get(stored.type) if layer else None, layer)


def _read(stored: Stored, rows: torch.Tensor | None) -> Value:
    value = blocks.unpack(stored)
    stored.release()
    if rows is None:
        return value
    return value.take_rows(rows) if isinstance(value, Coded) else value[rows]
