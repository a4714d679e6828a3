"""Patches for faults of `torch.compile` that give wrong results, or refuse our layers.

Importing `llm_quant.precision` registers them, so they also serve a model that its user compiles. Each is
applied when the compiler loads the module at fault, and only in the versions of PyTorch that need it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import wrapt

# Raise it with each new patch, so that no code that was compiled without that comes out of the cache.
_REVISION = 1


def _keep_gradients_of_functions(operators: Any) -> None:
    """Keep Dynamo from giving an autograd function zero gradients.

    It returns the function's intermediates beside its result. If one of them is the very same tensor, as
    after an in-place operation, the gradient goes to that one.
    """
    trace = operators.speculate_subgraph_with_auto_output_flattening

    def without_aliases(translator: Any, function: Any, *arguments: Any, **options: Any) -> Any:
        if "autograd.Function" in arguments[2:3] and options.get("allow_side_effects"):
            options["filter_aliased_intermediates"] = True
        return trace(translator, function, *arguments, **options)

    operators.speculate_subgraph_with_auto_output_flattening = without_aliases


def _add_up_scattered_rows(cpp: Any) -> None:
    """Make a vectorized `+=` add on one thread. It overwrites, so a token keeps only its last gradient."""
    store = cpp.CppVecKernel.store

    def as_on_many_threads(self: Any, name: str, index: Any, value: Any, mode: str | None = None) -> Any:
        with cpp.config.patch({"cpp.dynamic_threads": True} if mode == "atomic_add" else {}):
            return store(self, name, index, value, mode)

    cpp.CppVecKernel.store = as_on_many_threads


def _restore_unfused_buffers(cpp: Any) -> None:
    """Restore the buffers that Inductor has dropped when it gives up fusing two CPU loops."""
    node = cpp.OuterLoopFusedSchedulerNode
    can_fuse = node.check_outer_fusion_loop_level_attr

    def restoring(*arguments: Any) -> bool:
        is_fused, scope = can_fuse(*arguments), cpp.V.local_buffer_context
        if not is_fused and not hasattr(scope, "removed_buffers"):  # with which later versions do it
            cpp.V.graph.removed_buffers -= set(scope.global_buffers)
        return is_fused

    node.check_outer_fusion_loop_level_attr = restoring


def _split_loops_evenly(cpp: Any) -> None:
    """Split a CPU loop over `i // 32` in two only where 32 divides its length.

    Inductor drops the remainder, so a row that ends inside a block of scales would end in stale memory.
    """
    split = cpp.CppScheduling.try_loop_split

    def has_remainder(node: Any) -> bool:
        body = node.node.get_default_sizes_body()[1]
        indices = (each for each in body.indexing_exprs.values() if hasattr(each, "find"))
        divisions = (division.args for index in indices for division in index.find(cpp.FloorDiv))
        return any(body.var_ranges.get(index, 0) % divisor != 0 for index, divisor in divisions)

    def splitting_evenly(self: Any, nodes: list) -> list:
        return nodes if any(map(has_remainder, nodes)) else split(self, nodes)

    cpp.CppScheduling.try_loop_split = splitting_evenly


def _leave_e4m3_to_pytorch(lowering: Any) -> None:
    """Keep E4M3 tensors out of Triton on GPUs before Ada. It has no such dtype, yet emulated fp8 does."""
    is_unsupported = lowering.unsupported_input_tensor

    def also_e4m3(tensor: torch.Tensor, *rest: Any) -> bool:
        is_e4m3 = tensor.dtype == torch.float8_e4m3fn and tensor.is_cuda
        return (is_e4m3 and torch.cuda.get_device_capability() < (8, 9)) or is_unsupported(tensor, *rest)

    lowering.unsupported_input_tensor = also_e4m3


def _key_the_cache(codecache: Any) -> None:
    """Add `_REVISION` to the cache key of a compiled graph, which is a hash of this object's attributes."""
    describe = codecache.FxGraphHashDetails.__init__

    def with_revision(self: Any, *arguments: Any, **options: Any) -> None:
        describe(self, *arguments, **options)
        self.llm_quant_revision = _REVISION

    codecache.FxGraphHashDetails.__init__ = with_revision


# Each patch with its module, the first version that needs it, and the first that is not known to.
_PATCHES: list[tuple[Callable[[Any], None], str, tuple[int, int], tuple[int, int]]] = [
    (_keep_gradients_of_functions, "torch._dynamo.variables.higher_order_ops", (2, 11), (2, 12)),
    (_add_up_scattered_rows, "torch._inductor.codegen.cpp", (2, 5), (2, 11)),
    (_restore_unfused_buffers, "torch._inductor.codegen.cpp", (2, 5), (2, 11)),
    (_split_loops_evenly, "torch._inductor.codegen.cpp", (2, 5), (2, 15)),
    (_leave_e4m3_to_pytorch, "torch._inductor.lowering", (2, 5), (2, 13)),
    (_key_the_cache, "torch._inductor.codecache", (2, 5), (2, 15)),
]


@functools.cache
def mend_compiler() -> None:
    """Register the patches that this version of PyTorch needs. The others look nothing up."""
    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    for patch, module, first, end in _PATCHES:
        if first <= version < end:
            wrapt.register_post_import_hook(patch, module)
