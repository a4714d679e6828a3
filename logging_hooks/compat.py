"""Every patch that the hooks make to a dependency, and every use of a private name.

A patch is a context manager, undone when its block ends. Each function imports what it needs, since reading
a log must not wait for torch.
"""

import atexit
import contextlib
import functools
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

Wrap = Callable[[Any], Any]  # given a method, returns the one to call in its place
Patch = contextlib.AbstractContextManager[None]

# W&B's settings that start with x_ are no part of its public interface.
WANDB_FLUSH_SECONDS, WANDB_NO_METADATA = "x_transaction_log_flush_interval", "x_disable_meta"
_COLLECTIVE = re.compile(
    r"_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|(monitored_)?barrier)(_|$)"
)
# c10d's operators, by the kind of collective and the place of the argument that is sent. Next is the group.
_SENDING = {
    ("all_reduce", 0): ("allreduce_", "allreduce_coalesced_"),
    ("all_gather", 1): ("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"),
    ("reduce_scatter", 1): ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    ("all_to_all", 1): ("alltoall_", "alltoall_base_"),
    ("broadcast", 0): ("broadcast_",),
    ("reduce", 0): ("reduce_",),
    ("send", 0): ("send",),
}


@contextlib.contextmanager
def quiet_imports() -> Iterator[None]:
    """Importing ColossalAI warns of apex, TensorNVMe and deprecations, none of which concern a run."""
    # On a CPU with bf16, bitsandbytes asks for a package to run its 4-bit inference.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        # ColossalAI brings in torchao, which gives a root logger that has no handler one of its own.
        logging.root.addHandler(placeholder := logging.NullHandler())
        undo.callback(logging.root.removeHandler, placeholder)
        warnings.simplefilter("ignore")
        # torch.distributed.optim turns the warnings back on for its own notice, so they are not shown either.
        warnings.showwarning = lambda *args, **kwargs: None
        yield


@contextlib.contextmanager
def _wrapping(*patches: tuple[Any, str, Wrap]) -> Iterator[None]:
    """Each patch names an object or a class, and its method."""
    from unittest import mock

    with contextlib.ExitStack() as undo:
        for owner, name, wrap in patches:
            undo.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        yield


def time_stock_trainer(trainer: Any, phase: Callable[..., Wrap], timed_backward: Wrap) -> Patch:
    """ColossalAI's Trainer calls no hook between the parts of a step."""
    engine = trainer.engine
    return _wrapping(
        (engine.schedule, "load_batch", phase("batch")),
        (engine, "execute_schedule", phase("forward", "schedule")),
        (engine, "backward", timed_backward),
        (engine, "backward_by_grad", timed_backward),
        (engine, "zero_grad", phase("optimizer")),
        (engine, "step", phase("optimizer")),
        (trainer, "_call_hooks", phase("hooks")),
        (trainer, "_call_timer", phase("trainer")),
    )


@contextlib.contextmanager
def time_waits(phase: Wrap, on_gpu: bool) -> Iterator[None]:
    """ZeRO, FSDP and pipelines wait for other ranks deep in their own code, and tell nobody."""
    import torch

    def timed(wait: Callable) -> Callable:
        return torch.compiler.disable(phase(wait))

    # From torch 2.8, NCCL runs a blocking collective on the compute stream, and leaves no `Work` to wait for.
    group = torch.distributed.ProcessGroup
    eager_waits = _wrapping(
        *((group, name, timed) for name in vars(group) if _COLLECTIVE.match(name)),
        (torch.distributed.Work, "wait", timed),
        (torch.cuda.Stream, "wait_stream", timed),  # FSDP communicates on streams of its own
    )
    # Compiled code waits by an operator. A kernel for the device goes before that operator's general one.
    general = torch._C.DispatchKey.CompositeExplicitAutograd
    wait = functools.partial(torch.ops._c10d_functional.wait_tensor.default._op_dk, general)
    with eager_waits, torch.library._scoped_library("_c10d_functional", "IMPL") as library:
        library.impl("wait_tensor", timed(wait), "CUDA" if on_gpu else "CPU")
        yield


@contextlib.contextmanager
def watch_collectives(see: Callable[[str, list[Any], Any], None]) -> Iterator[None]:
    """Calls `see(kind, tensors, group)`. It sits in the dispatcher, since DDP sends from C++."""
    import torch
    from torch.utils._pytree import tree_leaves

    key = torch._C.DispatchKey.BackendSelect  # which every call passes, and no collective uses

    def watched(kind: str, place: int, operator: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
        see(kind, tree_leaves(arguments[place]), torch.distributed.ProcessGroup.unbox(arguments[place + 1]))
        return operator.redispatch(keys.remove(key), *arguments, **options)

    with torch.library._scoped_library("c10d", "IMPL") as library:
        for (kind, place), names in _SENDING.items():
            for name in names:
                kernel = functools.partial(watched, kind, place, getattr(torch.ops.c10d, name).default)
                library.impl(name, torch.compiler.disable(kernel), key.name, with_keyset=True)
        yield


def after_last_gradient(callback: Callable[[], Any]) -> None:
    """From within a backward pass. Callbacks run in the order in which they were queued."""
    import torch

    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_profiling() -> bool:
    import torch

    return torch.autograd.profiler._is_profiler_enabled


def fused_norms(tensors: list[Any]) -> Any:
    """A tensor of L2 norms, in a few launches however many tensors there are."""
    import torch

    return torch.stack(torch._foreach_norm(tensors, 2, dtype=torch.float32))


def throughput_inputs(trainer: Any) -> tuple[float, float] | None:
    """ThroughputHook's seconds and TFLOP for this step. Reading its metric would multiply it by the ranks."""
    metric = trainer.states.get("metrics", {}).get("train", {}).get("Throughput")
    if not hasattr(metric, "_tflop_per_step"):
        return None
    return trainer._timer.get_timer("Train-step").get_elapsed_time(), metric._tflop_per_step


def at_exit(callback: Callable[[], None]) -> Callable[[], object]:
    """Returns what cancels the call. Processes that multiprocessing forks run its finalizers, not atexit."""
    from multiprocessing.util import Finalize

    undo = contextlib.ExitStack()
    undo.callback(atexit.unregister, atexit.register(callback))
    undo.callback(Finalize(None, callback, exitpriority=0).cancel)
    return undo.close


def wandb_git_remote(settings: Any) -> str | None:
    """The URL that W&B is about to store with a run. It offers no way to see that beforehand."""
    from wandb.sdk.lib.gitlib import GitRepo

    return GitRepo(settings.git_root, settings.git_remote, remote_url=settings.git_remote_url).remote_url


def forget_wandb_run() -> None:
    """A run that could not finish stays in `wandb.run`, where it would be taken for the script's own."""
    import wandb

    wandb.run = None
