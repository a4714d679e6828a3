"""Emulated 16-bit matmuls for models that are not built from our layers."""

from typing import Any

import torch

from llm_quant.compat.torch_private import TorchDispatchMode
from llm_quant.precision.formats.dtypes import computable

_aten = torch.ops.aten
_MATMULS = {_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _aten.baddbmm.default}


class EmulatedMatmuls(TorchDispatchMode):
    """A mode in which a matmul in a dtype that the device lacks runs in fp32, and is then rounded.

    PyTorch's own fallback gives the same values up to 50 times more slowly.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _MATMULS or args[0].dtype not in (torch.bfloat16, torch.float16):
            return func(*args, **(kwargs or {}))
        return func(*map(computable, args), **(kwargs or {})).to(args[0].dtype)
