"""Parse a GGUF file's header, and map its tensors.

The package's `GGUFReader` makes two NumPy views for each string, which takes seconds for a vocabulary.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGUFValueType as ValueType

from llm_quant.errors import InputError, reading

_MAGIC = b"GGUF"
_NUMBERS = {
    ValueType.UINT8: "B",
    ValueType.INT8: "b",
    ValueType.UINT16: "H",
    ValueType.INT16: "h",
    ValueType.UINT32: "I",
    ValueType.INT32: "i",
    ValueType.UINT64: "Q",
    ValueType.INT64: "q",
    ValueType.FLOAT32: "f",
    ValueType.FLOAT64: "d",
    ValueType.BOOL: "?",
}
# JSON of what llama.cpp's keys leave out: transformers' config, and the tokenizer's own rules.
OWN_KEY, OWN_FORMAT = "llm_quant.export", 1


class Stored(NamedTuple):
    type: gguf.GGMLQuantizationType
    shape: tuple[int, ...]  # in PyTorch's order
    data: np.ndarray  # bytes, with a row for each of the tensor's
    mapping: mmap.mmap | None = None  # of the file that `data` lies in

    def release(self) -> None:
        """Take the pages that were read out of the process's resident memory. `data` stays valid."""
        if self.mapping is not None:
            self.mapping.madvise(mmap.MADV_DONTNEED)


class Container(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Stored]


class _Cursor:
    def __init__(self, buffer: mmap.mmap, position: int) -> None:
        self.buffer, self.position = buffer, position

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        self.position += layout.size
        return layout.unpack_from(self.buffer, self.position - layout.size)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def text(self) -> str:
        return self.numbers("s", self.number("Q"))[0].decode()

    def value(self) -> Any:
        kind = self.number("I")
        if kind != ValueType.ARRAY:
            return self.text() if kind == ValueType.STRING else self.number(_NUMBERS[kind])
        kind, count = self.number("I"), self.number("Q")
        if kind == ValueType.STRING:
            return [self.text() for _ in range(count)]
        return list(self.numbers(_NUMBERS[kind], count))


def open_container(path: Path) -> Container:
    with reading("it"), path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise InputError("it is not a GGUF file, or only a link to one.")
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        return _parse(_Cursor(buffer, len(_MAGIC)))
    except InputError:
        raise
    except (struct.error, ValueError, LookupError, TypeError, ArithmeticError):
        raise InputError("it is cut off or damaged. Copy or export it again.") from None


def _parse(cursor: _Cursor) -> Container:
    if (version := cursor.number("I")) not in (2, 3):  # 3 only added big-endian files
        raise InputError(f"it has GGUF version {version}, and only 2 and 3 can be read.")
    tensor_count, key_count = cursor.numbers("Q", 2)
    metadata = {cursor.text(): cursor.value() for _ in range(key_count)}
    listed = [
        (cursor.text(), cursor.numbers("Q", cursor.number("I"))[::-1], cursor.number("I"), cursor.number("Q"))
        for _ in range(tensor_count)
    ]
    alignment = metadata.get(gguf.Keys.General.ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)
    start = gguf.GGUFWriter.ggml_pad(cursor.position, alignment)
    tensors = {}
    for name, shape, number, offset in listed:
        if number not in gguf.GGML_QUANT_SIZES:
            raise InputError(f"its {name} has type {number}, which the gguf package does not know.")
        kind = gguf.GGMLQuantizationType(number)
        in_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
        data = np.frombuffer(cursor.buffer, np.uint8, math.prod(in_bytes), start + offset)
        tensors[name] = Stored(kind, shape, data.reshape(in_bytes), cursor.buffer)
    return Container(metadata, tensors)
