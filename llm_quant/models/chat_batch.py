"""A batch whose rows hold several conversations, and in which only some tokens count."""

from collections.abc import Callable, Mapping

import torch

from llm_quant.models.targets import IGNORE


class ChatBatch(dict[str, torch.Tensor]):
    """A model's `input_ids` and `position_ids`. Their counts stay on the host, so nobody waits for them."""

    counts: list[int]  # of the tokens in each row that count in the loss

    @classmethod
    def of(
        cls, inputs: Mapping[str, torch.Tensor], labels: torch.Tensor, send: Callable
    ) -> tuple["ChatBatch", torch.Tensor]:
        """Count a loader's batch, and `send` its tensors to the device."""
        labels = labels.masked_fill(inputs["position_ids"] == 0, IGNORE)  # nothing predicts a first token
        packed = cls({name: send(value) for name, value in inputs.items()})
        packed.counts = (labels[:, 1:] != IGNORE).sum(1).tolist()
        return packed, send(labels)

    @property
    def count(self) -> int:
        return sum(self.counts)

    def counts_by_part(self, parts: int) -> list[int]:
        """Return the count of each of the equal parts that a pipeline divides the rows into."""
        rows = -(-len(self.counts) // parts)
        return [sum(self.counts[start : start + rows]) for start in range(0, len(self.counts), rows)]
