"""Train GPT-2 in low precision on ColossalAI."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llm_quant.colossal import Engine, QuantPlugin, Trainer, launch

__version__ = "0.3.0.dev0"
__all__ = ["Engine", "QuantPlugin", "Trainer", "launch"]


def __getattr__(name: str) -> Any:
    """Resolved on first use, so that `llm-quant --help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("llm_quant.colossal"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
