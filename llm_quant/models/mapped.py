"""Read a file of tensors one at a time, without the file becoming part of the process's resident memory."""

import weakref
import zipfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import safe_open

_MOST_MAPPED = 2**25  # bytes read through one mapping


class TensorFile:
    """A safetensors file, or one of `torch.save`.

    Pages that were read count as resident for as long as their mapping lasts, and a mapping lasts as long as
    any of its tensors. So the file is mapped anew every few tensors.
    """

    def __init__(self, path: Path) -> None:
        file = path.open("rb")  # a run that is still going may delete its checkpoint meanwhile
        weakref.finalize(self, file.close)
        descriptor = Path(f"/dev/fd/{file.fileno()}")
        self._path, self._is_pickle = descriptor if descriptor.exists() else path, path.suffix == ".bin"
        self._can_map = not self._is_pickle or zipfile.is_zipfile(path)  # torch's first format cannot be
        self._map()

    def _map(self) -> None:
        self._read: Callable[[str], torch.Tensor]
        if self._is_pickle:
            loaded = torch.load(str(self._path), "cpu", weights_only=True, mmap=self._can_map)
            self._read, self.names = loaded.__getitem__, list(loaded.keys())
        else:
            opened = safe_open(self._path, "pt")
            self._read, self.names = opened.get_tensor, opened.keys()
        self._handed_out = 0

    def read(self, name: str) -> torch.Tensor:
        if self._can_map and self._handed_out >= _MOST_MAPPED:
            self._map()
        tensor = self._read(name)
        self._handed_out += tensor.nbytes
        return tensor
