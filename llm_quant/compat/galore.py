"""Lets ColossalAI import where bitsandbytes is missing. Only its 8-bit GaLore optimizers use it."""

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

import torch

from llm_quant.errors import InputError

_BASE_MODULE = "bitsandbytes.optim.optimizer"


class _MissingBase(torch.optim.Optimizer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.param_groups = []  # its `__del__` reads them
        raise InputError(f"{type(self).__name__} needs bitsandbytes. Run `pip install bitsandbytes`.")


def import_optimizers_without_bitsandbytes() -> None:
    """Import ColossalAI's optimizers over a stand-in base class. To others, bitsandbytes stays missing."""
    if importlib.util.find_spec("bitsandbytes") is not None:
        return
    sys.modules[_BASE_MODULE] = stand_in = ModuleType(_BASE_MODULE)
    vars(stand_in)["Optimizer2State"] = _MissingBase
    try:
        importlib.import_module("colossalai.nn.optimizer")
    finally:
        del sys.modules[_BASE_MODULE]
