"""The error of the quantized all-reduce of gradients, for 8 to 1,024 ranks simulated in one process.

python -m benchmarks.traffic.many_ranks

Each rank's gradient is that of its own sequence, in a GPT that has trained for a while. It is compared with
a ring all-reduce, which rounds each partial sum again.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch

from benchmarks.traffic import config
from llm_quant.colossal.parallel.quantized_collectives import Exchange
from llm_quant.data import TrainLoader, load_tokenizer, open_corpus
from llm_quant.experiments.markdown import print_table
from llm_quant.models import QuantGPT
from llm_quant.precision.communication import parse_communication

RANKS = (8, 32, 128, 1024)
FORMATS = ("int8", "fp8", "int4")
TRAINING_STEPS = 200

Gradients = dict[str, torch.Tensor]


def exchanged(name: str, by_rank: Sequence[Gradients]) -> tuple[torch.Tensor, ...]:
    """Return three means of the gradients: the exact one, our exchange's under DDP, and a ring's."""
    exchange = Exchange(parse_communication("communication", dict(gradients=name)))
    codec, keys, like = exchange.communication.gradients, list(by_rank[0]), list(by_rank[0].values())
    assert codec is not None

    def message(rows: torch.Tensor, sender: int | str) -> torch.Tensor:
        return codec.encode(rows, exchange.dither(codec, keys, like, sender))

    rows = [codec.to_rows(grads.values()) for grads in by_rank]
    mean = codec.mean(torch.stack([message(each, rank) for rank, each in enumerate(rows)]), torch.float32)
    ring = torch.zeros_like(mean)
    for rank, each in enumerate(rows):
        ring = codec.decode(message(ring + each, rank), torch.float32)
    exact = sum((each.double() for each in rows), torch.zeros(())) / len(rows)
    return exact, codec.decode(message(mean, "mean"), torch.float32), ring / len(rows)


def errors(name: str, by_rank: Sequence[Gradients]) -> tuple[float, ...]:
    """Return the errors of our mean and of a ring's, relative to the exact mean's norm."""
    exact, *found = exchanged(name, by_rank)
    return tuple(float((each - exact).norm() / exact.norm()) for each in found)


def real_gradients(ranks: int, training_steps: int = TRAINING_STEPS) -> list[Gradients]:
    torch.manual_seed(0)
    model = QuantGPT(**{key: value for key, value in config.model.items() if key != "type"})
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    tokens = open_corpus(None, load_tokenizer("bytes")).train
    alone = dict(accumulation=1, rank=0, world_size=1, seed=0, vocab_size=256)
    loader = TrainLoader(tokens, seq_length=config.SEQ_LENGTH, batch_size=config.BATCH_SIZE, **alone)
    batches: Iterator[torch.Tensor] = (ids for ids, _ in loader)
    for ids in itertools.islice(batches, training_steps):
        optimizer.zero_grad()
        model(ids, labels=ids).backward()
        optimizer.step()
    names, params = zip(*model.named_parameters(), strict=True)
    sequences = itertools.islice((ids for batch in batches for ids in batch.split(1)), ranks)
    return [
        dict(zip(names, torch.autograd.grad(model(ids, labels=ids), params), strict=True))
        for ids in sequences
    ]


def main() -> None:
    by_rank = real_gradients(max(RANKS))
    rows = []
    for name in FORMATS:
        ours, ring = zip(*(errors(name, by_rank[:ranks]) for ranks in RANKS), strict=True)
        for label, row in ((name, ours), (f"{name} in a ring", ring)):
            rows.append([label, *(f"{error:.1%}" for error in row)])
    print_table(["error of the mean", *(f"{ranks:,} ranks" for ranks in RANKS)], rows)


if __name__ == "__main__":
    main()
