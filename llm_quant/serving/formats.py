"""The formats that servers read. Each is one module, with the functions of `ServingFormat`."""

import importlib
from typing import TYPE_CHECKING, Protocol, cast

if TYPE_CHECKING:  # the command line lists the formats, and must start without torch
    from pathlib import Path

    from llm_quant.serving.tensors import Served

GGUF, COMPRESSED_TENSORS = "gguf", "compressed-tensors"
# By the name that `--format` and `Recipe.server` give.
FORMATS = {GGUF: "llm_quant.serving.gguf", COMPRESSED_TENSORS: "llm_quant.serving.compressed_tensors"}


class ServingFormat(Protocol):
    def refusal(self, served: "Served") -> str | None:
        """Say what the format cannot hold, and the fix. It reads no tensor, so it can precede training."""

    def file_size(self, served: "Served") -> int:
        """Return the bytes that the weights' file will take, at most. Given `served.dtype`, it reads none."""

    def write(self, served: "Served", path: "Path") -> None:
        """Write a model that was not refused, one tensor at a time."""

    def read(self, path: "Path") -> "Served":
        """Open an export. Its tensors are read only when they are asked for."""


def serving_format(name: str) -> ServingFormat:
    return cast(ServingFormat, importlib.import_module(FORMATS[name]))
