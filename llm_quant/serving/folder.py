"""Write a folder that transformers loads, with only one shard of its tensors in memory at a time."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from llm_quant.serving.tensors import Coded, Served, narrowed

SHARD_BYTES = 2**30

Tensors = dict[str, torch.Tensor]


def write_plain(served: Served, folder: Path) -> None:
    """Write every tensor wide, in the model's dtype unless that would lose something."""
    dtype = served.wide_dtype(also=Coded.dequantize)
    tensors = ({name: narrowed(name, entry.read_wide(), dtype)} for name, entry in served.tensors.items())
    write_folder(served, folder, dtype, tensors)


def write_folder(
    served: Served, folder: Path, dtype: torch.dtype, groups: Iterable[Tensors], **settings: Any
) -> None:
    """Write the tokenizer, the config with these `settings`, and the tensors. A group stays in one shard."""
    served.tokenizer.save(folder)
    about = {"torch_dtype": str(dtype).removeprefix("torch."), "trained_seq_length": served.window}
    config = json.dumps({**served.config, **about, **settings}, indent=2)
    (folder / "config.json").write_text(config + "\n", encoding="utf-8")
    shards, size = [], 0
    for shard in _in_shards(groups):
        save_tensors(shard, folder / str(len(shards)))
        shards.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(shards) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    files = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(number)).rename(folder / file)
        files.update(dict.fromkeys(names, file))
    index = json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=2)
    (folder / "model.safetensors.index.json").write_text(index + "\n", encoding="utf-8")


def save_tensors(tensors: Tensors, file: Path) -> None:
    save_file(tensors, file, metadata={"format": "pt"})
    # safetensors ignores the umask, which would keep colleagues from reading the file.
    shutil.copymode(file.with_name("config.json"), file)


def _in_shards(groups: Iterable[Tensors]) -> Iterator[Tensors]:
    shard: Tensors = {}
    size = 0
    for group in groups:
        added = sum(tensor.nbytes for tensor in group.values())
        if shard and size + added > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        # Copied, since safetensors refuses tensors that share memory, as a head and its embedding may.
        shard.update(
            {name: each.clone(memory_format=torch.contiguous_format) for name, each in group.items()}
        )
        size += added
    yield shard
