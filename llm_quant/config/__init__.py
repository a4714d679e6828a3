"""Load a Python config file, apply overrides, and check it.

Internal: users rely on the files' keys, which docs/configs.md lists. But a config that `tune` wrote may
import `llm_quant.config.source.run_source`, so that name stays.
"""

import importlib
from typing import TYPE_CHECKING, Any

from llm_quant.config.schema import RunConfig

if TYPE_CHECKING:
    from llm_quant.config.load import DEMO, load_config

__all__ = ["DEMO", "RunConfig", "load_config"]


def __getattr__(name: str) -> Any:
    """Import the loader on first use. It needs torch, which `status` and `compare` do without."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("llm_quant.config.load"), name)
