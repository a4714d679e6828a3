"""Train a config's model for a few steps at each width and seed, on the engine that `train` uses."""

import dataclasses
import gc
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from llm_quant.colossal.engine import Engine
from llm_quant.colossal.world import World, reseed
from llm_quant.data import Blend, Corpus, ids_of
from llm_quant.errors import RunError, is_out_of_memory
from llm_quant.experiments.coord_check.probe import Probe
from llm_quant.run_setup.build.data import build_loaders
from llm_quant.run_setup.build.engine import build_engine
from llm_quant.run_setup.check.run import Setup

SMALLER = "Give smaller --widths, or lower model.depth or BATCH_SIZE."
_LARGE = 10**6  # parameters. A smaller model trains in less time than a garbage collection takes


@dataclass(frozen=True)
class Curves:
    """Arrays by width, seed, step and layer. Step 0 is before the first update."""

    widths: tuple[int, ...]
    layers: tuple[str, ...]
    size: np.ndarray
    change: np.ndarray  # since step 0


@dataclass(frozen=True)
class Trials:
    world: World
    corpus: Corpus | Blend
    steps: int
    seeds: int

    def run(self, setups: Sequence[Setup], advance: Callable[[int], None]) -> Curves:
        """Train each of `setups`, which differ in width, on each seed. A seed fixes the batches."""
        measured = []
        for setup, offset in itertools.product(setups, range(self.seeds)):
            config = dataclasses.replace(setup.config, seed=setup.config.seed + offset)
            try:
                measured += self._train(dataclasses.replace(setup, config=config))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                raise RunError(f"Width {setup.spec.hidden_size} ran out of memory. {SMALLER}") from None
            if setup.spec.params > _LARGE:
                gc.collect()  # an engine holds cycles, and the next model may need its memory
            advance(1)
        values = np.array([list(sizes.values()) for sizes in measured])
        values = values.reshape(len(setups), self.seeds, self.steps + 1, -1, 2)
        widths = tuple(setup.spec.hidden_size for setup in setups)
        return Curves(widths, tuple(measured[0]), values[..., 0], values[..., 1])

    def _train(self, setup: Setup) -> list[dict[str, tuple[float, float]]]:
        loader, _ = build_loaders(setup, self.corpus, 0)
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        engine = build_engine(setup, self.world, None)
        engine.train()
        probe = Probe(engine.module, ids_of(next(batches)[0]))
        measured = [probe.measure()]
        for step in range(1, self.steps + 1):
            reseed(setup.config.seed, step)
            if not _update(engine, list(itertools.islice(batches, setup.layout.accumulation))):
                diverged = dict.fromkeys(measured[0], (np.nan, np.nan))
                return measured + [diverged] * (self.steps + 1 - step)
            measured.append(probe.measure())
        return measured


def _update(engine: Engine, batches: list[Any]) -> bool:
    """Take a step, and return whether it updated. fp16 overflows are retried, so all widths get as many."""
    optimizer = engine.optimizer
    while True:
        can_retry = optimizer.scaler is not None and optimizer.loss_scale > optimizer.scaler.min_scale
        engine.zero_grad()
        engine.execute_schedule(iter(batches))
        engine.step()
        if not (optimizer.skipped and can_retry):
            return not optimizer.skipped
