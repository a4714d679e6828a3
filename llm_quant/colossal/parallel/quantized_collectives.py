"""All-reduce, reduce-scatter and all-gather in few bits.

A ring would round each partial sum again, once for every rank. So each rank takes one slice, and gets every
rank's codes for it directly:

    gradients ──round──▶ all-to-all ──sum in fp32──▶ my slice of the mean ──round──▶ all-gather

ZeRO stops at the slice. A value is thus rounded once or twice, however many ranks there are.

The noise that rounds a value follows from the step, the rank and the parameter's name. So it needs no stored
state, does not depend on how gradients fall into buckets, and is alike for every copy of a tied weight.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from llm_quant.compat.collectives import Group, start_all_gather, start_all_to_all
from llm_quant.precision.communication import Communication
from llm_quant.precision.formats.codec import Codec, Dither
from llm_quant.precision.formats.format import padded
from llm_quant.precision.formats.stochastic import noise

Gradients = dict[str, torch.Tensor]  # by name, of one dtype
Transfer = Iterator[list[Any]]  # yields the work of each collective that it starts, and goes on after that


class Exchange:
    """Runs quantized collectives. Every rank of a group must make the same calls in the same order."""

    def __init__(self, communication: Communication) -> None:
        self.communication = communication
        self.steps = 0
        self._uses: Counter[str] = Counter()
        self._under_way: list[tuple[Transfer, Any]] = []

    def end_step(self) -> None:
        self.steps += 1
        self.restart_step()

    def restart_step(self) -> None:
        """Have the next collectives round with the same noise as the step's first ones."""
        self._uses.clear()

    def start(self, transfer: Transfer) -> None:
        """Start a transfer, and advance each earlier one, so that all overlap with the backward pass."""
        first = next(transfer)
        self._advance()
        self._under_way.append((transfer, first))

    def finish(self) -> None:
        while self._under_way:
            self._advance()

    def _advance(self) -> None:
        earlier, self._under_way = self._under_way, []
        for transfer, works in earlier:
            for work in works:
                work.wait()  # on a GPU, only the stream does
            if (following := next(transfer, None)) is not None:
                self._under_way.append((transfer, following))

    def all_reduce(self, grads: Gradients, group: Group, then: Callable[[], Any] | None = None) -> Transfer:
        """Overwrite each gradient with the ranks' mean, which is the same on all to the last bit."""
        codec, ranks, rank = self._gradient_codec, dist.get_world_size(group), dist.get_rank(group)
        keys, tensors = self.keys(grads), list(grads.values())
        sent = codec.encode(codec.to_rows(tensors, ranks), self.dither(codec, keys, tensors, rank, ranks))
        received = torch.empty_like(sent)
        yield start_all_to_all(received, sent, group)

        mean = codec.mean(received.unflatten(0, (ranks, -1)), torch.float32)
        if dither := self.dither(codec, keys, tensors, "mean", ranks):
            dither = Dither(dither.rows.view(ranks, -1)[rank], dither.columns)
        own = codec.encode(mean, dither)
        del mean, sent
        yield start_all_gather(received, own, group)

        means = codec.from_rows(codec.decode(received, tensors[0].dtype), [each.numel() for each in tensors])
        torch._foreach_copy_(tensors, [mean.view_as(each) for mean, each in zip(means, tensors, strict=True)])
        if then is not None:
            then()

    def reduce_scatter(
        self, grads: Gradients, group: Group, keep: Callable[[list[torch.Tensor]], Any]
    ) -> Transfer:
        """Average the gradients, and give `keep` this rank's flat shard of each, as ZeRO divides them."""
        codec, ranks = self._gradient_codec, dist.get_world_size(group)
        parts = [padded(grad.reshape(-1), ranks).view(ranks, -1) for grad in grads.values()]
        sizes, dtype = [each.shape[1] for each in parts], parts[0].dtype
        parts = [padded(each, codec.width) for each in parts]
        if dither := self.dither(codec, self.keys(grads), parts, dist.get_rank(group)):
            by_tensor = dither.rows.split([each.numel() // codec.width for each in parts])
            dither = Dither(
                torch.cat([each.view(ranks, -1) for each in by_tensor], 1).flatten(), dither.columns
            )
        sent = codec.encode(torch.cat(parts, 1).view(-1, codec.width), dither)
        received = torch.empty_like(sent)
        del grads, parts
        yield start_all_to_all(received, sent, group)

        keep(codec.from_rows(codec.mean(received.unflatten(0, (ranks, -1)), dtype), sizes))

    @property
    def _gradient_codec(self) -> Codec:
        assert self.communication.gradients is not None
        return self.communication.gradients

    def keys(self, names: Any) -> list[str]:
        """A key for each name's rounding noise, which differs with every use of that name in a step."""
        self._uses.update(iter(names))
        return [f"{name}/{self._uses[name]}" for name in names]

    def dither(
        self, codec: Codec, keys: list[str], tensors: Sequence[torch.Tensor], sender: Any, multiple: int = 1
    ) -> Dither | None:
        """The rounding noise for `codec.to_rows(tensors, multiple)`; None if it rounds to nearest."""
        if not codec.is_stochastic:
            return None
        device, prefix = tensors[0].device, f"{self.steps}/{sender}"
        counts = [codec.rows_in(each.numel()) for each in tensors]
        rows = [noise(f"{prefix}/{key}", count, device) for key, count in zip(keys, counts, strict=True)]
        rows.append(noise(prefix, -sum(counts) % multiple, device))
        return Dither(torch.cat(rows), noise(prefix, codec.width, device))


def gather_rounded(codec: Codec, own: Sequence[torch.Tensor], group: Group) -> list[torch.Tensor]:
    """All-gather flat tensors into a row for each rank. Its own is rounded too, so that all agree."""
    ranks, sent = dist.get_world_size(group), codec.encode(codec.to_rows(own))
    received = sent.new_empty(ranks * len(sent), codec.row_bytes)
    for work in start_all_gather(received, sent, group):
        work.wait()
    rows = codec.decode(received, own[0].dtype).unflatten(0, (ranks, -1))
    return codec.from_rows(rows, [len(each) for each in own])


def in_buckets(tensors: dict[Any, torch.Tensor], size: int) -> Iterator[dict[Any, torch.Tensor]]:
    """Group the tensors into buckets of one dtype, each of which ends once it has `size` values."""
    for dtype in dict.fromkeys(each.dtype for each in tensors.values()):
        bucket, filled = {}, 0
        for key, tensor in tensors.items():
            if tensor.dtype == dtype:
                bucket[key], filled = tensor, filled + tensor.numel()
            if filled >= size:
                yield bucket
                bucket, filled = {}, 0
        if bucket:
            yield bucket
