"""Which phase of a step this process is in.

Phases nest, and each moment counts towards the innermost only. Entering or leaving one makes a mark, and
`lap` adds up the time between the marks:

    entered   |------------- forward -------------|
                        |- all_reduce -|
    counted   | forward |  all_reduce  | forward  |
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from time import perf_counter
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from logging_hooks import compat

WAITING = "all_reduce"  # stands for all communication that compute does not overlap
_traced: list[Any] = []  # the profiler's ranges that are open


class Timeline:
    """Records when phases start and end. On a GPU it uses CUDA events, so the host waits only in `lap`."""

    active: ClassVar["Timeline | None"] = None

    def __init__(self, on_gpu: bool) -> None:
        self.stream = torch.cuda.current_stream() if on_gpu else None
        self.was_traced = False  # since the last lap
        self._open: list[tuple[str, contextlib.ExitStack]] = []
        self._outside: str | None = None
        self._marks: list[tuple[Any, str | None]] = []
        self._mark()

    def enter(self, name: str, label: str | None = None) -> None:
        self._open.append((name, _open_range(label or name)))
        self._mark()

    def leave(self) -> None:
        _, traced = self._open.pop()
        self._mark()
        traced.close()

    def set_outside(self, name: str | None) -> None:
        """Count all time as `name`, outside any step, until this is called with None."""
        self._outside = name
        self._mark()

    def lap(self) -> dict[str, float]:
        """Return the seconds in each phase since the last lap. Time in no phase is left out."""
        self._mark()
        marks, self._marks, self.was_traced = self._marks, self._marks[-1:], False
        if self.stream is not None:
            marks[-1][0].synchronize()
        seconds: dict[str, float] = defaultdict(float)
        for (began, name), (ended, _) in itertools.pairwise(marks):
            if name is not None:
                seconds[name] += ended - began if self.stream is None else began.elapsed_time(ended) / 1000
        return dict(seconds)

    def _mark(self) -> None:
        self.was_traced |= compat.is_profiling()
        if self.stream is None:
            stamp: Any = perf_counter()
        else:
            stamp = self.stream.record_event(torch.cuda.Event(enable_timing=True))
        self._marks.append((stamp, self._outside or (self._open[-1][0] if self._open else None)))


def _open_range(name: str) -> contextlib.ExitStack:
    """Open a named range for Nsight and PyTorch's profiler. Any thread may close the result."""
    opened = contextlib.ExitStack()
    if torch.version.cuda:
        opened.callback(torch.cuda.nvtx.range_end, torch.cuda.nvtx.range_start(name))
    if compat.is_profiling():
        _traced.append(traced := opened.enter_context(contextlib.ExitStack()))
        opened.callback(_traced.remove, traced)
        traced.enter_context(torch.profiler.record_function(name))
    return opened


def end_traced_ranges() -> None:
    """Close the open profiler ranges. If the profiler stopped first, they would have no length."""
    for traced in reversed(_traced):
        traced.close()


@contextlib.contextmanager
def phase(name: str, label: str | None = None) -> Iterator[None]:
    """Count a block, or a function, as this phase. This does nothing unless a `PhaseHook` is attached.

    Traces show it as `label`, or else by its name.
    """
    if timeline := Timeline.active:
        timeline.enter(name, label)
    try:
        yield
    finally:
        if timeline:
            timeline.leave()


def labelled(name: str) -> contextlib.AbstractContextManager:
    """Name a block in traces, without counting its time as a phase."""
    return _open_range(name) if Timeline.active else contextlib.nullcontext()


@contextlib.contextmanager
def backward_phase(outputs: Any) -> Iterator[None]:
    """Time a backward pass from `outputs`. What follows its last gradient counts as communication.

    DDP waits for its buckets in C++, in a callback at the end of the pass. Ours is queued first.
    """
    with phase("backward"), contextlib.ExitStack() as stack:
        if Timeline.active and dist.is_initialized() and dist.get_world_size() > 1:
            first = outputs[0] if isinstance(outputs, list | tuple) else outputs
            queue = compat.after_last_gradient
            hook = first.register_hook(lambda _: queue(lambda: stack.enter_context(phase(WAITING))))
            stack.callback(hook.remove)
        yield
