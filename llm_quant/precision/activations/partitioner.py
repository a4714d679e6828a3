"""`SAVED_ACTIVATIONS` inside `torch.compile`.

The compiler cuts a graph into a forward and a backward one, and chooses what goes from one to the other.
We then put an operator that packs each activation after its last use in the first, and one that unpacks it
before its first use in the second. So a compiled region of any size never holds them all at full width.
"""

import contextlib
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._functorch.config
from torch import fx
from torch._guards import detect_fake_mode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from llm_quant.errors import InputError
from llm_quant.precision.activations.backward_graph import (
    is_attention,
    is_rectified,
    needed_exactly,
    projections,
)
from llm_quant.precision.activations.packing import (
    SIGNS,
    channel_scales,
    is_worth_packing,
    memory_order,
    without_drawing,
)
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.formats.tensor import QuantizedTensor
from llm_quant.precision.fusion import fused_for_format

_aten = torch.ops.aten
_in_use: dict[str, Quantizer] = {}  # by its repr, which is what a cached graph holds


def _quantizer(key: str) -> Quantizer:
    if key not in _in_use:
        raise InputError(
            "This code was compiled for a model with other saved_activations. Call torch.compiler.reset() "
            "between the two."
        )
    return _in_use[key]


def _parts(quantizer: Quantizer, matrix: torch.Tensor, channels: torch.Tensor) -> list[torch.Tensor]:
    packed = quantizer.quantize(matrix / channels.float())
    return [
        each.contiguous() for each in (packed.codes, packed.scales, packed.tensor_scale) if each is not None
    ]


def _matrix(quantizer: Quantizer, parts: list[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    """`like` has its rows, its columns and a last dimension of 0, so that one kernel serves all sizes."""
    columns = like.shape[1]
    size = min(quantizer.block_size or columns, columns)
    shape = torch.Size((len(like), -(-columns // size), size))
    channels, codes, scales, *rest = parts
    packed = QuantizedTensor(codes, scales, quantizer.format, shape, columns, *rest)
    return (packed.dequantize() * channels.float()).to(like.dtype).contiguous()


def _fused(function: Callable, quantizer: Quantizer, columns: int) -> Callable:
    """torch 2.5 computes nonsense where a kernel for all sizes has to pad the last block."""
    size = min(quantizer.block_size or columns, columns)
    return function if columns % size or isinstance(quantizer.block, tuple) else fused_for_format(function)


@torch.library.custom_op(
    "llm_quant::pack_saved", mutates_args=(), schema="(Tensor tensor, str key) -> Tensor[]"
)
def _pack(tensor: torch.Tensor, key: str) -> list[torch.Tensor]:
    quantizer, matrix = _quantizer(key), tensor.reshape(-1, tensor.shape[-1]).detach()
    channels = channel_scales(quantizer, matrix, is_compiled=True)
    with without_drawing(quantizer, tensor.device):
        return [channels, *_fused(_parts, quantizer, len(channels))(quantizer, matrix, channels)]


@_pack.register_fake
def _packed_like(tensor: torch.Tensor, key: str) -> list[torch.Tensor]:
    quantizer, matrix = _quantizer(key), tensor.reshape(-1, tensor.shape[-1])
    channels = channel_scales(quantizer, matrix)
    return [channels, *_parts(quantizer, matrix, channels)]


@torch.library.custom_op(
    "llm_quant::unpack_saved",
    mutates_args=(),
    schema="(Tensor[] parts, str key, int[] shape, ScalarType dtype) -> Tensor",
)
def _unpack(parts: list[torch.Tensor], key: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    quantizer, columns = _quantizer(key), shape[-1]
    like = parts[0].new_empty(torch.Size(shape[:-1]).numel(), columns, 0, dtype=dtype)
    return _fused(_matrix, quantizer, columns)(quantizer, [each.detach() for each in parts], like).view(shape)


@_unpack.register_fake
def _unpacked_like(parts: list[torch.Tensor], key: str, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    return parts[0].new_empty(shape, dtype=dtype)


@contextlib.contextmanager
def packing_when_compiled(quantizer: Quantizer, weight_shapes: Collection[torch.Size]) -> Iterator[None]:
    """Around the forward and the backward pass, since code is compiled when it is first called."""
    from torch._inductor import compile_fx

    cut = compile_fx.min_cut_rematerialization_partition

    def partition(joint: fx.GraphModule, inputs: Any, *rest: Any, **options: Any) -> Any:
        results = options["num_fwd_outputs"]
        activations = _activations(joint, results, weight_shapes)
        _steer_cut(joint.graph, activations)
        forward, backward = cut(joint, inputs, *rest, **options)
        activations -= needed_exactly(joint.graph, backward.graph)
        _drop_marks(backward.graph)
        _pack_between(forward, backward, results, activations, repr(quantizer))
        return forward, backward

    autograd: Any = torch._functorch.config
    dynamo: Any = torch._dynamo.config
    with (
        mock.patch.object(compile_fx, "min_cut_rematerialization_partition", partition),
        mock.patch.dict(_in_use, {repr(each): each for each in (quantizer, SIGNS)}),
        dynamo.patch(automatic_dynamic_shapes=False),
        # What is cheap is computed again, and two views of a tensor are not packed apart.
        autograd.patch(ban_recompute_materialized_backward=False, recompute_views=True),
        autograd.patch(enable_autograd_cache=False),  # its key would not know of the packing
    ):
        yield


def _activations(joint: fx.GraphModule, results: int, weight_shapes: Collection[torch.Size]) -> set[str]:
    """The names of the nodes that may be packed."""
    # The inputs come detached, but the graph returns a gradient or None for each.
    (output,) = joint.graph.find_nodes(op="output")
    gradients = tree_leaves(output.args)[results:]
    found = {
        node
        for node, gradient in zip(joint.graph.find_nodes(op="placeholder"), gradients, strict=False)
        if gradient is not None and node.meta["val"].shape not in weight_shapes
    }
    for node in joint.graph.nodes:
        if node.target is _aten.embedding.default or found.intersection(node.all_input_nodes):
            found.add(node)
    return {node.name for node in found}


def _steer_cut(joint: fx.Graph, activations: set[str]) -> None:
    """Tell the partitioner what to keep and what to compute again, where packing changes the best choice."""
    for node in joint.nodes:
        if node.target is _aten.relu.default and node.name in activations:  # its signs are packed with it
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
        elif node.target is _aten.randint.default:  # dropout's keys, which are small
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        elif is_attention(node) and node.meta.get("recompute"):  # Q and K would be kept exact
            for each in projections(node, activations):
                each.meta.update({key: node.meta[key] for key in ("recompute", "ac_graph_id")})


def _drop_marks(backward: fx.Graph) -> None:
    for node in backward.find_nodes(op="call_function", target=torch.ops.llm_quant.wgrad_operand.default):
        node.replace_all_uses_with(node.all_input_nodes[0])
        backward.erase_node(node)


def _pack_between(
    forward: fx.GraphModule, backward: fx.GraphModule, results: int, activations: set[str], key: str
) -> None:
    (output,) = forward.graph.find_nodes(op="output")
    received = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    outputs = list(output.args[0][:results])
    for node in output.args[0][results:]:
        value = node.meta.get("val")
        if node.name not in activations or not torch.is_tensor(value) or not value.is_floating_point():
            outputs.append(node)
        elif not all(isinstance(size, int) for size in value.shape):
            raise InputError("saved_activations needs fixed shapes. Compile with dynamic=False.")
        elif is_worth_packing(value):
            outputs += _pack_one(forward.graph, node, backward.graph, received[node.name], key)
        else:
            outputs.append(node)
    output.args = (tuple(outputs),)
    if "desc" in output.meta:  # newer versions describe each output
        output.meta["desc"] = [*output.meta["desc"][:results], *[None] * (len(outputs) - results)]
    forward.recompile()
    backward.recompile()


def _pack_one(
    forward: fx.Graph, node: fx.Node, backward: fx.Graph, received: fx.Node, key: str
) -> list[fx.Node]:
    """Returns what now goes from one graph to the other in its place."""
    value, ops = node.meta["val"], torch.ops.llm_quant
    order, back = memory_order(value)
    uses = [each for each in forward.nodes if each.op != "output" and (each is node or each in node.users)]
    after = next(each for each in forward.nodes if each > uses[-1] and each.op != "placeholder")
    first_use, sent = min(received.users), []

    def carry(tensor: fx.Node, key: str) -> fx.Node:
        packed = _call(forward, ops.pack_saved.default, tensor, key)
        arrivals = []
        for index, part in enumerate(packed.meta["val"]):
            sent.append(_call(forward, operator.getitem, packed, index))
            with backward.inserting_before(received):
                arrivals.append(backward.placeholder(f"{node.name}_packed_{len(sent)}"))
            arrivals[-1].meta["val"] = part
        shape = list(tensor.meta["val"].shape)
        return _call(backward, ops.unpack_saved.default, arrivals, key, shape, value.dtype)

    with forward.inserting_before(after), backward.inserting_before(first_use):
        in_order = _call(forward, _aten.permute.default, node, order)
        unpacked = carry(in_order, key)
        if is_rectified(node):
            signs = carry(_call(forward, _aten.sign.default, in_order), repr(SIGNS))
            tiny = _call(backward, _aten.mul.Tensor, signs, torch.finfo(value.dtype).tiny)
            unpacked = _call(backward, _aten.maximum.default, unpacked, tiny)
        received.replace_all_uses_with(_call(backward, _aten.permute.default, unpacked, back))
    backward.erase_node(received)
    return sent


def _call(graph: fx.Graph, target: Callable, *arguments: Any) -> fx.Node:
    node = graph.call_function(target, arguments)
    values: Any = fx.map_arg(arguments, lambda each: each.meta["val"])
    with detect_fake_mode(values):
        node.meta["val"] = target(*values)
    return node
