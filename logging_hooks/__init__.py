"""ColossalAI hooks that measure a run and report it to W&B, a file and the terminal. See docs/hooks.md.

The names in `__all__` are the public interface. The modules behind them are internal.
"""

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

__all__ = [
    "JsonlHook",
    "PeakMemoryHook",
    "PhaseHook",
    "Sink",
    "SpeedHook",
    "TensorBoardHook",
    "TerminalHook",
    "Throughput",
    "TraceHook",
    "WandBHook",
    "WeightNormHook",
    "parse_log",
    "parse_throughput",
    "paused",
    "peak_tflops",
    "phase",
    "read_log",
    "read_metrics",
    "redact",
    "run_summary",
    "step_record",
    "strict_json",
]

# Names resolve on first use: the hooks import ColossalAI, which takes seconds, and reading a log need not.
_MODULES = {
    "JsonlHook": "sinks.jsonl",
    "PeakMemoryHook": "measure.memory",
    "PhaseHook": "measure.phases",
    "Sink": "sinks.base",
    "SpeedHook": "measure.speed",
    "TensorBoardHook": "sinks.tensorboard",
    "TerminalHook": "sinks.terminal",
    "Throughput": "parsing.logs",
    "TraceHook": "measure.trace",
    "WandBHook": "sinks.wandb_hook",
    "WeightNormHook": "measure.weight_norms",
    "parse_log": "parsing.logs",
    "parse_throughput": "parsing.logs",
    "paused": "record",
    "peak_tflops": "measure.peaks",
    "phase": "timeline",
    "read_log": "parsing.logs",
    "read_metrics": "jsonl",
    "redact": "redaction",
    "run_summary": "record",
    "step_record": "record",
    "strict_json": "jsonl",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with quiet_imports():
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
