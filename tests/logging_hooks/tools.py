"""A tiny model on ColossalAI's stock Trainer, and hooks that let a test watch or steer it."""

import os
from time import perf_counter

import colossalai.legacy
import torch
from colossalai.interface import OptimizerWrapper
from colossalai.legacy.engine import Engine
from colossalai.legacy.trainer import Trainer
from colossalai.legacy.trainer import hooks as stock
from colossalai.logging import get_dist_logger
from colossalai.utils import MultiTimer
from torch import nn

from logging_hooks import Sink, record, step_record, timeline

BATCH_SIZE = 4


class TinyGPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(16, 8)
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.head = nn.Linear(8, 16, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def launch(**config):
    rank, world_size, port = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    colossalai.legacy.launch(config, rank, world_size, "127.0.0.1", port, backend="gloo", verbose=False)
    return rank


def batches(count, seed=0):
    tokens = torch.randint(16, (count, 2, BATCH_SIZE), generator=torch.Generator().manual_seed(seed))
    return [tuple(batch) for batch in tokens]


def make_trainer(model=None, schedule=None):
    model = model or TinyGPT()
    optimizer = OptimizerWrapper(torch.optim.SGD(model.parameters(), lr=0.1))
    engine = Engine(model, optimizer, nn.CrossEntropyLoss(), schedule=schedule)
    logger = get_dist_logger()
    logger.set_level("WARNING")
    return Trainer(engine, timer=MultiTimer(), logger=logger)


def fit(*hooks, steps=3, trainer=None, start=0, seed=0, epochs=1, **options):
    """Train for `steps` an epoch, as if `start` steps had been done before."""
    trainer = trainer or make_trainer()
    trainer._cur_step = start
    trainer.fit(batches(steps, seed), epochs=epochs, hooks=list(hooks), **options)
    return trainer


class Collect(Sink):
    def open(self, trainer):
        self.rows, self.closed = [], []

    def write(self, row):
        self.rows.append(row)

    def close(self, summary, failed):
        self.closed.append((summary, failed))

    def column(self, name):
        return [row.get(name) for row in self.rows]


class EachStep(stock.BaseHook):
    """Calls `action(trainer, step)` at the end of each step, and records what it returns."""

    def __init__(self, action, priority=5):
        super().__init__(priority)
        self.action = action

    def after_train_iter(self, trainer, *outputs):
        row = step_record(trainer)
        row.update(self.action(trainer, row["step"]) or {})


def fail_at(failing_step):
    def fail(trainer, step):
        if step == failing_step:
            raise RuntimeError("out of memory")

    return EachStep(fail)


def report_error(trainer):
    """What a trainer that knows `on_error` does when a step raises."""
    for hook in trainer.hooks:
        if hasattr(hook, "on_error"):
            hook.on_error(trainer, RuntimeError("out of memory"))


class FakeTime:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds

    def steps_take(self, *seconds):
        """A hook under which the steps take these times, in turn."""
        durations = iter(seconds)
        return EachStep(lambda trainer, step: self.advance(next(durations)))


class StallingTime:
    """The real clock, but for stalls that take no time and outweigh whatever a slow machine adds.

    Ranks share `file`. Another rank's stall reaches this clock only while this rank waits for others.
    """

    STALL = 1e6

    def __init__(self, file):
        self.file, self.stalls = file, 0
        file.touch()

    def install(self, set_attribute=setattr):
        for module in (timeline, record):
            set_attribute(module, "perf_counter", self)
        return self

    def stall(self):
        self.stalls += 1
        with self.file.open("ab") as shared:
            shared.write(b".")

    def __call__(self):
        line = timeline.Timeline.active
        if line is not None and line._marks[-1][1] == timeline.WAITING:
            self.stalls = self.file.stat().st_size
        return perf_counter() + self.STALL * self.stalls
