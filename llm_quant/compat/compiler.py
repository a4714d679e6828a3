"""The process-wide settings that `torch.compile` needs for our blocks. It reads them at their first call."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch._dynamo
import torch._functorch.config


@contextlib.contextmanager
def compiler_settings(device: torch.device) -> Iterator[None]:
    dynamo: Any = torch._dynamo.config
    autograd: Any = torch._functorch.config
    with contextlib.ExitStack() as stack:
        # A block is smaller than DDP's graph splitting assumes.
        stack.enter_context(dynamo.patch(optimize_ddp=False))
        # Blocks with other recipes, and each stage of a schedule, need a compilation of their own.
        stack.enter_context(dynamo.patch(cache_size_limit=128))
        if device.type == "cpu":
            # What norms, activations and dropout hand to a matmul is computed again, and not kept.
            stack.enter_context(autograd.patch(ban_recompute_materialized_backward=False))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # TF32 is the config's choice
        yield


def keeping_saved_tensors() -> contextlib.AbstractContextManager:
    """For a graph that goes backward twice. One that was compiled or cached without this overwrites them."""
    autograd: Any = torch._functorch.config
    return autograd.patch(donated_buffer=False)


@functools.cache
def mend_loop_fusion() -> None:
    """When torch 2.5 gives up fusing two CPU loops, it forgets to restore the buffers that it dropped."""
    from torch._inductor.codegen import cpp
    from torch._inductor.virtualized import V

    node: Any = cpp.OuterLoopFusedSchedulerNode
    can_fuse = node.check_outer_fusion_loop_level_attr

    def restoring(*arguments: Any) -> bool:
        is_fused, scope = can_fuse(*arguments), V.local_buffer_context
        if not is_fused and not hasattr(scope, "removed_buffers"):  # with which later versions do it
            V.graph.removed_buffers -= set(scope.global_buffers)
        return is_fused

    node.check_outer_fusion_loop_level_attr = restoring


@functools.cache
def mend_loop_splitting() -> None:
    """Inductor splits a CPU loop over `i // 32` in two, and drops what is left after the last whole 32.

    A row that ends inside a block of scales would then end in whatever the memory held.
    """
    from torch._inductor.codegen import cpp
    from torch.utils._sympy.functions import FloorDiv

    scheduling: Any = cpp.CppScheduling
    split = scheduling.try_loop_split

    def has_remainder(node: Any) -> bool:
        body = node.node.get_default_sizes_body()[1]
        indices = (each for each in body.indexing_exprs.values() if hasattr(each, "find"))
        divisions = (division.args for index in indices for division in index.find(FloorDiv))
        return any(body.var_ranges.get(index, 0) % divisor != 0 for index, divisor in divisions)

    def splitting_evenly(self: Any, nodes: list) -> list:
        return nodes if any(map(has_remainder, nodes)) else split(self, nodes)

    scheduling.try_loop_split = splitting_evenly
