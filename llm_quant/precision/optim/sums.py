"""Sums of 16-bit gradients, over micro-batches and over ranks, that do not drift.

bf16 keeps 8 bits, so each addition to a long sum loses much of its term: 1,024 micro-batches end 27% off.
Long sums are therefore kept in fp32, and rounded once. Short ones are left as they are, and cost nothing.
"""

from collections.abc import Iterable

import torch

FEW_PASSES = 4  # this many gradients add up in 16 bits about as well as one is rounded
FEW_RANKS = 2  # whose sum is rounded once in any case
FEW_TENSOR_RANKS = 8  # for activations, which each layer rounds anyway: a ring of 8 is 0.3% off


def sum_dtype(dtype: torch.dtype, terms: int, few: int = FEW_RANKS) -> torch.dtype:
    """Return the dtype in which to add up this many terms."""
    return torch.float32 if dtype.itemsize == 2 and terms > few else dtype


class GradientSum:
    """Lets autograd add a few terms to each tensor's `.grad`, then moves them to an fp32 sum beside it.

    The whole gradient is always `.grad` plus that sum. `.grad` is changed in place only, since DDP, ZeRO
    and FSDP hold views of it.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._tensors = [tensor for tensor in tensors if tensor.dtype.itemsize == 2]
        self._sums: dict[torch.Tensor, torch.Tensor] = {}
        self._is_settled = True
        self.terms = 0
        self.most_bytes = 0  # that the sums have taken

    def make_room(self) -> None:
        """Move `.grad` to the fp32 sums if it holds enough terms. Call this before adding each term."""
        if self.terms >= FEW_PASSES:
            if grads := self._add_to_sums():
                torch._foreach_zero_(grads)
            self._is_settled, self.terms = False, 0
        self.terms += 1

    def settle(self) -> None:
        """Make `.grad` the whole gradient. The sums keep what its rounding lost, so more terms may follow."""
        if self._is_settled:
            return
        if grads := self._add_to_sums():
            sums = list(self._sums.values())
            torch._foreach_copy_(grads, sums)
            torch._foreach_sub_(sums, grads)
        self._is_settled, self.terms = True, FEW_PASSES

    def finish(self) -> None:
        """Make `.grad` the whole gradient, and free the sums."""
        if not self._is_settled and (grads := self._add_to_sums()):
            torch._foreach_copy_(grads, list(self._sums.values()))
        self.clear()

    def clear(self) -> None:
        self._sums, self._is_settled, self.terms = {}, True, 0

    def _add_to_sums(self) -> list[torch.Tensor]:
        """Add each gradient to its sum, and return them in that order. One that is None drops its sum."""
        grads = {tensor: tensor.grad.detach() for tensor in self._tensors if tensor.grad is not None}
        self._sums = {
            tensor: self._sums[tensor]
            if tensor in self._sums
            else torch.zeros_like(grad, dtype=torch.float32)
            for tensor, grad in grads.items()
        }
        self.most_bytes = max(self.most_bytes, sum(each.nbytes for each in self._sums.values()))
        if grads:
            torch._foreach_add_(list(self._sums.values()), list(grads.values()))
        return list(grads.values())
