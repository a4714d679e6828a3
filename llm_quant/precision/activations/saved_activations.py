"""What a model keeps for its backward pass: packed in a few bits if asked, and counted."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from llm_quant.compat import autograd
from llm_quant.compat.autograd import Checked, Restore
from llm_quant.compat.compiler import keeping_saved_tensors
from llm_quant.models.head import Head
from llm_quant.precision.activations import packing
from llm_quant.precision.activations.checkpointed import blocks_of, checkpoint_may_round
from llm_quant.precision.activations.mode import PackingMode
from llm_quant.precision.activations.partitioner import packing_when_compiled
from llm_quant.precision.activations.recomputation import recomputing
from llm_quant.precision.activations.saving_nodes import SavingNodes
from llm_quant.precision.formats.quantizer import Quantizer


class _Kept:
    """It lives for as long as the backward pass needs `tensors`."""

    def __init__(self, tensors: list[torch.Tensor], restore: Restore) -> None:
        self.tensors, self.restore = tensors, restore

    def __call__(self) -> torch.Tensor:
        return self.restore()


class SavedActivations:
    """Create it before the model is cut, and `watch` the wrapper that the loop will call."""

    _compiled_for: tuple[Quantizer | None, bool] = (None, False)  # in this process

    def __init__(self, model: nn.Module, quantizer: Quantizer | None, are_reused: bool = False) -> None:
        """They `are_reused` if a step may go backward twice."""
        self._model, self.quantizer, self._are_reused = model, quantizer, are_reused
        self._shapes = {param.shape for param in model.parameters()}
        self._blocks = blocks_of(model)
        # A checkpointed block keeps only its input. What it recomputes is soon used, and stays exact.
        self._is_checkpointed = getattr(getattr(model, "spec", None), "checkpoint", False) or getattr(
            model, "is_gradient_checkpointing", False
        )
        self._is_hooked = quantizer is not None or are_reused or self._is_checkpointed
        self._packed = WeakIdKeyDictionary()  # by storage, and then by the place in it
        self._alive: weakref.WeakSet[_Kept] = weakref.WeakSet()
        self._stack = contextlib.ExitStack()
        self._counts: list[int] | None = None
        self._head_shape: torch.Size | None = None  # while a head runs
        self._nodes = SavingNodes()
        self._drop_stale_compiled_code()

    def _drop_stale_compiled_code(self) -> None:
        """The compiler does not notice that its code packs in another way than is now wanted."""
        if (self.quantizer, self._are_reused) != SavedActivations._compiled_for:
            SavedActivations._compiled_for = (self.quantizer, self._are_reused)
            torch.compiler.reset()

    @property
    def are_packed(self) -> bool:
        return self.quantizer is not None

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[None]:
        """Passes inside it pack nothing. Run them uncompiled, since compiled code would still pack."""
        quantizer, self.quantizer = self.quantizer, None
        try:
            yield
        finally:
            self.quantizer = quantizer

    def stop_packing(self) -> None:
        """Keep activations exact from now on. Call it between steps, and outside `unpacked`."""
        self.quantizer = None
        self._drop_stale_compiled_code()

    def watch(self, wrapper: nn.Module) -> None:
        self._wrapper = wrapper
        self._shapes |= {param.shape for param in self._model.parameters()}  # as they are cut
        if self._is_hooked:
            self._add_hooks()

    def _add_hooks(self) -> list[Any]:
        enter, leave = map(torch.compiler.disable, (self._enter, self._leave))
        return [
            self._wrapper.register_forward_pre_hook(enter),
            self._wrapper.register_forward_hook(leave, always_call=True),
        ]

    @contextlib.contextmanager
    def measuring(self) -> Iterator[list[int]]:
        """It gets the bytes that are kept at the end of each forward pass, weights and gradients aside."""
        handles = [] if self._is_hooked else self._add_hooks()
        for head in (each for each in self._model.modules() if isinstance(each, Head)):
            handles.append(head.register_forward_pre_hook(lambda head, _: self._in_head(head.weight.shape)))
            handles.append(head.register_forward_hook(lambda *_: self._in_head(None), always_call=True))
        self._counts = []
        try:
            yield self._counts
        finally:
            self._counts = None
            for handle in handles:
                handle.remove()

    def _in_head(self, shape: torch.Size | None) -> None:
        self._head_shape = shape

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around each pass. The backward one may run parts of the forward one again, and must do so alike."""
        with contextlib.ExitStack() as stack:
            if self._are_reused:
                stack.enter_context(keeping_saved_tensors())
            if self.quantizer is not None and not self._is_checkpointed:
                stack.enter_context(PackingMode(self.quantizer))
                stack.enter_context(recomputing())
                stack.enter_context(packing_when_compiled(self.quantizer, self._shapes))
            yield

    def _enter(self, *_: Any) -> None:
        if not torch.is_grad_enabled():
            return
        self._stack.enter_context(self.running())
        if self.quantizer is not None or self._counts is not None:
            keep = torch.compiler.disable(self._keep)  # it may be called between two compiled regions
            self._stack.enter_context(torch.autograd.graph.saved_tensors_hooks(keep, _Kept.__call__))

    def _leave(self, wrapper: nn.Module, inputs: Any, outputs: Any) -> None:
        self._stack.close()
        self._nodes.finish(outputs)
        autograd.keep_gradient_hooks(self._model.parameters(), outputs)
        if self._counts is not None and torch.is_grad_enabled():
            storages = [tensor.untyped_storage() for kept in self._alive for tensor in kept.tensors]
            sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
            for param in self._model.parameters():
                sizes.pop(param.untyped_storage().data_ptr(), None)
            self._counts.append(sum(sizes.values()))

    def _keep(self, tensor: torch.Tensor) -> _Kept:
        if (
            self.quantizer is None
            or not packing.is_worth_packing(tensor)
            or not autograd.is_activation(tensor)
        ):
            return self._as_it_is(tensor)
        if (may_round := checkpoint_may_round(tensor, self._blocks)) is None:
            kept = self._as_it_is(tensor)
            self._nodes.ask(tensor, functools.partial(self._pack, self.quantizer, tensor, kept))
        elif may_round:
            self._pack(self.quantizer, tensor, kept := self._as_it_is(tensor))
        else:  # a view of Q or K would keep V's memory too
            is_part = tensor.untyped_storage().nbytes() > tensor.nbytes
            kept = self._as_it_is(tensor.detach().clone() if is_part else tensor)
        return kept

    def _as_it_is(self, tensor: torch.Tensor) -> _Kept:
        checked = Checked.of(tensor)
        is_heads_gradient = tensor.shape == self._head_shape and not tensor.requires_grad
        is_counted = not (is_heads_gradient or autograd.is_view_of_weight(tensor))
        return self._counted(
            [checked.tensor] if is_counted and tensor.layout == torch.strided else [], checked.restore
        )

    def _pack(self, quantizer: Quantizer, tensor: torch.Tensor, kept: _Kept) -> None:
        """From now on, `kept` holds the tensor in few bits, or holds nothing and computes it again."""
        kept.tensors, kept.restore = (
            [],
            autograd.recomputation(tensor) or self._packed_once(quantizer, tensor),
        )
        autograd.note_packed(tensor, weakref.ref(kept))

    def _packed_once(self, quantizer: Quantizer, tensor: torch.Tensor) -> Restore:
        order, back = packing.memory_order(tensor)
        in_order, dtype = tensor.detach().permute(order), tensor.dtype
        known = self._packed.setdefault(tensor.untyped_storage(), weakref.WeakValueDictionary())
        place, shape = autograd.place_in_storage(in_order), in_order.shape
        if (matrix := known.get(place)) is None:
            packed = packing.pack(quantizer, in_order)
            signs = packing.pack(packing.SIGNS, in_order.sign()) if autograd.is_rectified(tensor) else None

            def unpack() -> torch.Tensor:
                values = packed.unpack(dtype)
                return values.maximum(signs.unpack(dtype).mul_(torch.finfo(dtype).tiny)) if signs else values

            matrix = known[place] = self._counted(packed.tensors + (signs.tensors if signs else []), unpack)
        return lambda: matrix().view(shape).permute(back)

    def _counted(self, tensors: list[torch.Tensor], restore: Restore) -> _Kept:
        self._alive.add(kept := _Kept(tensors, restore))
        return kept
