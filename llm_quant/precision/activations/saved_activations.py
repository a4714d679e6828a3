"""`SavedActivations` hooks into a model's passes, to pack what they save and to count its bytes."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from llm_quant.compat import autograd
from llm_quant.compat.compiler import keeping_saved_tensors
from llm_quant.compat.packing import patched_for_packing
from llm_quant.compat.patching import patched
from llm_quant.compat.torch_private import version_of
from llm_quant.precision.activations import compiled_packing, packing, recomputation, rules
from llm_quant.precision.activations.eager_graph import PendingTensors, checkpoint_may_round, source_of
from llm_quant.precision.activations.mode import PackingMode
from llm_quant.precision.activations.recomputation import Restore, recomputed_attention, recomputed_gelu
from llm_quant.precision.anatomy import blocks_of
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.mixtures import mixtures_in
from llm_quant.precision.weights.tensor import is_stored, parts_of


class _Kept:
    """What autograd holds in place of a saved tensor. It lives as long as backward needs `tensors`."""

    def __init__(self, tensors: list[torch.Tensor], restore: Restore) -> None:
        self.tensors, self.restore = tensors, restore

    def __call__(self) -> torch.Tensor:
        return self.restore()


def _shapes_in(model: nn.Module) -> set[torch.Size]:
    return {each.shape for param in model.parameters() for each in (param, parts_of(param)[0])}


class SavedActivations:
    """Packs and counts a model's saved tensors. Create it before sharding, and then `watch` the wrapper."""

    _compiled_for: tuple[Quantizer | None, bool] = (None, False)  # in this process

    def __init__(self, model: nn.Module, quantizer: Quantizer | None, are_reused: bool = False) -> None:
        """Pack with `quantizer`, if any. Activations `are_reused` if a step may go backward twice."""
        self._model, self.quantizer, self._are_reused = model, quantizer, are_reused
        self._shapes = _shapes_in(model)
        # From a rounded input, a mixture's second pass would choose other experts than its first.
        blocks = (each for each in blocks_of(model, in_any_list=True) if not any(mixtures_in(each)))
        self._blocks = set(map(autograd.module_called, blocks))
        self._is_hooked = quantizer is not None or are_reused or self._is_checkpointed
        self._packed = WeakIdKeyDictionary()  # by storage, and then by the place in it
        self._alive: weakref.WeakSet[_Kept] = weakref.WeakSet()
        self._stack = contextlib.ExitStack()
        self._counts: list[int] | None = None
        self._offloads = False
        self._pending = PendingTensors()
        self._drop_stale_compiled_code()

    def _drop_stale_compiled_code(self) -> None:
        """Reset the compiler, which does not notice that its code packs in another way than is now wanted."""
        if (self.quantizer, self._are_reused) != SavedActivations._compiled_for:
            SavedActivations._compiled_for = (self.quantizer, self._are_reused)
            torch.compiler.reset()

    @property
    def _is_checkpointed(self) -> bool:
        """Whether blocks keep only their inputs. What they recompute is soon used, and stays exact."""
        model = self._model  # transformers' Trainer turns checkpointing on only when it starts to train
        is_ours = getattr(getattr(model, "spec", None), "checkpoint", False)
        return is_ours or getattr(model, "is_gradient_checkpointing", False)

    @property
    def are_packed(self) -> bool:
        return self.quantizer is not None

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[None]:
        """Pause packing within the block. Run its passes uncompiled, since compiled code would still pack.

        Activations wait in the host's memory instead, since a GPU may have no room for them unpacked.
        """
        with patched(self, "_offloads", self.are_packed), patched(self, "quantizer", None):
            yield

    def stop_packing(self) -> None:
        """Keep activations exact from now on. Call it between steps, and outside `unpacked`."""
        self.quantizer = None
        self._drop_stale_compiled_code()

    def watch(self, wrapper: nn.Module) -> None:
        """Follow the forward passes of `wrapper`, which is the module that the loop will call."""
        self._wrapper = wrapper
        self._shapes |= _shapes_in(self._model)  # as they are sharded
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
        """Yield a list of the bytes kept at the end of each forward pass, weights and gradients aside."""
        counts: list[int] = []
        with patched(self, "_counts", counts), contextlib.ExitStack() as stack:
            for handle in [] if self._is_hooked else self._add_hooks():
                stack.enter_context(handle)
            yield counts

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Hold what a pass needs, forward or backward. The latter may recompute, and must do so alike."""
        with contextlib.ExitStack() as stack:
            if self._are_reused:
                stack.enter_context(keeping_saved_tensors())
            if self.quantizer is not None and not self._is_checkpointed:
                partition = functools.partial(compiled_packing.partition, self.quantizer, self._shapes)
                stack.enter_context(PackingMode(self.quantizer))
                stack.enter_context(patched_for_packing(recomputed_attention, recomputed_gelu, partition))
            yield

    def _enter(self, *_: Any) -> None:
        if not torch.is_grad_enabled():
            return
        self._stack.enter_context(self.running())
        if self.quantizer is not None or self._counts is not None or self._offloads:
            keep = torch.compiler.disable(self._keep)  # it may be called between two compiled regions
            self._stack.enter_context(torch.autograd.graph.saved_tensors_hooks(keep, _Kept.__call__))

    def _leave(self, wrapper: nn.Module, inputs: Any, outputs: Any) -> None:
        self._stack.close()
        self._pending.finish(outputs)
        autograd.keep_gradient_hooks(self._model.parameters(), outputs)
        if self._counts is not None and torch.is_grad_enabled():
            tensors = (part for kept in self._alive for tensor in kept.tensors for part in parts_of(tensor))
            storages = [tensor.untyped_storage() for tensor in tensors]
            sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
            for param in self._model.parameters():
                for part in parts_of(param):
                    sizes.pop(part.untyped_storage().data_ptr(), None)
            self._counts.append(sum(sizes.values()))

    def _keep(self, tensor: torch.Tensor) -> _Kept:
        is_activation = rules.is_worth_packing(tensor) and source_of(tensor) is not None
        is_activation = is_activation and not is_stored(tensor)
        if is_activation and self._offloads:
            return _Kept([], functools.partial(tensor.detach().to("cpu", copy=True).to, tensor.device))
        if self.quantizer is None or not is_activation:
            return self._as_it_is(tensor)
        if (may_round := checkpoint_may_round(tensor, self._blocks)) is None:
            kept = self._as_it_is(tensor)
            self._pending.add(tensor, functools.partial(self._pack, self.quantizer, tensor, kept))
        elif may_round:
            self._pack(self.quantizer, tensor, kept := self._as_it_is(tensor))
        else:  # a view of Q or K would keep V's memory too
            is_part = tensor.untyped_storage().nbytes() > tensor.nbytes
            kept = self._as_it_is(tensor.detach().clone() if is_part else tensor)
        return kept

    def _as_it_is(self, tensor: torch.Tensor) -> _Kept:
        exact, version = tensor.detach(), version_of(tensor)

        def restore() -> torch.Tensor:
            if version_of(exact) != version:  # under hooks, autograd no longer checks this
                raise RuntimeError(
                    f"A tensor of shape {list(exact.shape)} that the backward pass needs has been "
                    "modified by an inplace operation."
                )
            return exact

        is_state = isinstance(autograd.base_of(tensor), nn.Parameter) or hasattr(tensor, "is_weight_gradient")
        return self._counted([] if is_state or tensor.layout != torch.strided else [exact], restore)

    def _pack(self, quantizer: Quantizer, tensor: torch.Tensor, kept: _Kept) -> None:
        """Make `kept` hold the tensor in few bits, or hold nothing and compute it again."""
        kept.restore = recomputation.recomputation(tensor) or self._packed_once(quantizer, tensor)
        kept.tensors = []
        recomputation.note_packed(tensor, kept)

    def _packed_once(self, quantizer: Quantizer, tensor: torch.Tensor) -> Restore:
        """Pack `tensor`, unless the same values of its storage have been packed for another node."""
        order, back = packing.memory_order(tensor)
        in_order, dtype = tensor.detach().permute(order), tensor.dtype
        known = self._packed.setdefault(tensor.untyped_storage(), weakref.WeakValueDictionary())
        shape = in_order.shape
        extent = in_order.numel() if in_order.is_contiguous() else (shape, in_order.stride())
        place = (tensor.storage_offset(), extent, dtype, version_of(tensor))
        if (matrix := known.get(place)) is None:
            has_signs = autograd.operator_of(source_of(tensor)) in rules.SIGNED_RESULTS
            packed = packing.pack(quantizer, in_order)
            signs = packing.pack(packing.SIGNS, in_order.sign()) if has_signs else None

            def unpack() -> torch.Tensor:
                values = packed.unpack(dtype)
                return values.maximum(signs.unpack(dtype).mul_(torch.finfo(dtype).tiny)) if signs else values

            matrix = known[place] = self._counted(packed.tensors + (signs.tensors if signs else []), unpack)
        return lambda: matrix().view(shape).permute(back)

    def _counted(self, tensors: list[torch.Tensor], restore: Restore) -> _Kept:
        self._alive.add(kept := _Kept(tensors, restore))
        return kept
