"""ColossalAI hooks that measure a run and report it to W&B, a file and the terminal. See docs/hooks.md.

In each step, the hooks of `measure/` put numbers in one shared dict, the step's record (`record`). `reduce`
exchanges those that differ between ranks, and the hooks of `sinks/` write the record down on rank 0.

The names in `__all__` are the public interface. The modules behind them are internal.
"""

# ruff: noqa: F401
import importlib
from typing import TYPE_CHECKING, Any

from logging_hooks.compat import quiet_imports

if TYPE_CHECKING:
    from logging_hooks.jsonl import read_metrics, strict_json
    from logging_hooks.measure.memory import PeakMemoryHook
    from logging_hooks.measure.peaks import peak_tflops
    from logging_hooks.measure.phases import PhaseHook
    from logging_hooks.measure.speed import SpeedHook
    from logging_hooks.measure.trace import TraceHook
    from logging_hooks.measure.weight_norms import WeightNormHook
    from logging_hooks.parsing.logs import Throughput, parse_log, parse_throughput, read_log
    from logging_hooks.record import paused, run_summary, step_record
    from logging_hooks.redaction import redact
    from logging_hooks.sinks.base import Sink
    from logging_hooks.sinks.jsonl import JsonlHook
    from logging_hooks.sinks.tensorboard import TensorBoardHook
    from logging_hooks.sinks.terminal import TerminalHook
    from logging_hooks.sinks.wandb_hook import WandBHook
    from logging_hooks.timeline import phase

# Names resolve on first use: the hooks import ColossalAI, which takes seconds, and reading a log need not.
_NAMES = {
    "jsonl": ["read_metrics", "strict_json"],
    "measure.memory": ["PeakMemoryHook"],
    "measure.peaks": ["peak_tflops"],
    "measure.phases": ["PhaseHook"],
    "measure.speed": ["SpeedHook"],
    "measure.trace": ["TraceHook"],
    "measure.weight_norms": ["WeightNormHook"],
    "parsing.logs": ["Throughput", "parse_log", "parse_throughput", "read_log"],
    "record": ["paused", "run_summary", "step_record"],
    "redaction": ["redact"],
    "sinks.base": ["Sink"],
    "sinks.jsonl": ["JsonlHook"],
    "sinks.tensorboard": ["TensorBoardHook"],
    "sinks.terminal": ["TerminalHook"],
    "sinks.wandb_hook": ["WandBHook"],
    "timeline": ["phase"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with quiet_imports():
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
