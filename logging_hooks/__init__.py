"""ColossalAI hooks that measure a run and report it to W&B, a file and the terminal. See docs/hooks.md.

In each step, the hooks of `measure/` put numbers in one shared dict, the step's record (`record`). `reduce`
exchanges those that differ between ranks, and the hooks of `sinks/` write the record down on rank 0.

The names in `__all__` are the public interface. The modules behind them are internal.
"""

# ruff: noqa: F401
import ast
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from logging_hooks.compat import quiet_imports

# Each of these imports is made on first use: ColossalAI takes seconds to load, and reading a log needs none.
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

(_block,) = (node for node in ast.parse(Path(__file__).read_bytes()).body if isinstance(node, ast.If))
_imports = [line for line in _block.body if isinstance(line, ast.ImportFrom)]
_MODULES = {each.name: str(line.module) for line in _imports for each in line.names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with quiet_imports():
        return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
