"""Which settings to try, and which to believe.

The fastest of many noisy trials is mostly the luckiest. So the best few run again, and the best of those
must then beat the config as it is in pairs of fresh trials, which had no part in choosing it.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from llm_quant.experiments.compare.intervals import paired_gap
from llm_quant.experiments.plan.settings import Settings
from llm_quant.experiments.tune.trial import Outcome

_FINALISTS, _ROUNDS = 3, 2
_CLOSE = 1.2  # a step up to this many times as long may be noise


@dataclass(frozen=True)
class Speedup:
    """A geometric mean over pairs of trials, and its 95% interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class Verdict:
    winner: Settings | None  # None if nothing ran
    challenger: Settings | None = None
    speedup: Speedup | None = None  # of the challenger; None if it had nothing to run against


@dataclass
class Search:
    own: Settings
    candidates: Sequence[Settings]  # that should fit, the likeliest first
    measure: Callable[[str, Settings], Outcome]  # it is told the trial's purpose
    trials: int
    pairs: int
    outcomes: dict[Settings, list[Outcome]] = field(default_factory=dict)

    def run(self) -> Verdict:
        self._screen()
        self._play_off()
        while ranking := self._ranking():
            best = ranking[0]
            if best == self.own or self.own not in ranking:
                return Verdict(best)
            if speedup := self._confirm(best):
                return Verdict(best if speedup.low > 1 else self.own, best, speedup)
        return Verdict(None)

    def seconds(self, settings: Settings) -> float:
        """The median time of a step. It is infinite for settings that have not run, or have ever failed."""
        times = [outcome.step_seconds for outcome in self.outcomes.get(settings, ())]
        return statistics.median(each for each in times if each) if times and all(times) else math.inf

    def _ranking(self) -> list[Settings]:
        return sorted((each for each in self.outcomes if self.seconds(each) < math.inf), key=self.seconds)

    def _run(self, purpose: str, settings: Settings) -> float | None:
        outcome = self.measure(purpose, settings)
        self.outcomes.setdefault(settings, []).append(outcome)
        return outcome.step_seconds

    def _try(self, settings: Settings, spare: int = 0) -> float:
        if settings not in self.outcomes and len(self.outcomes) < self.trials - spare:
            self._run("screen", settings)
        return self.seconds(settings)

    def _screen(self) -> None:
        """Try one kind of setting at a time. Compilation is last, since each new shape compiles again."""
        if self.own in self.candidates:
            self._try(self.own)
        may_compile = len({each.compile for each in self.candidates}) > 1
        plain = [each for each in self.candidates if not (may_compile and each.compile)]
        divisions = list(dict.fromkeys(each.division for each in plain))
        divisions.sort(key=lambda division: division != self.own.division)
        ladders = {division: [each for each in plain if each.division == division] for division in divisions}
        spare = int(may_compile and self.trials > 2)

        self._climb(ladders[divisions[0]], spare + min(len(divisions) - 1, self.trials // 3))
        size = (self._ranking() or plain)[0].micro_batch
        for division in divisions[1:]:
            ladder = ladders[division]
            nearest = min(ladder, key=lambda each: (each.checkpoint, abs(math.log(each.micro_batch / size))))
            if self._try(nearest, spare) == math.inf:
                self._try(min(ladder, key=lambda each: (each.micro_batch, not each.checkpoint)), spare)
        for best in self._ranking()[:1]:
            self._climb(ladders.get(best.division, []), spare)
        uncompiled = [each for each in self._ranking() if not each.compile]
        for settings in (replace(each, compile=True) for each in uncompiled):
            if may_compile and settings in self.candidates and self._try(settings) < math.inf:
                break

    def _climb(self, ladder: list[Settings], spare: int) -> None:
        """Try micro-batches from the largest down, while that helps.

        Checkpointing only adds work, so it is tried only on micro-batches that do not run without it.
        """
        largest_plain = 0
        for checkpoint in (False, True):
            fastest = math.inf
            rungs = [each for each in ladder if each.checkpoint == checkpoint]
            for settings in sorted(rungs, key=lambda each: -each.micro_batch):
                if checkpoint and settings.micro_batch <= largest_plain:
                    break
                seconds = self._try(settings, spare)
                if seconds < math.inf and not checkpoint:
                    largest_plain = max(largest_plain, settings.micro_batch)
                if seconds > _CLOSE * fastest:
                    break
                fastest = min(fastest, seconds)

    def _play_off(self) -> None:
        ranking = self._ranking()
        close = [each for each in ranking if self.seconds(each) <= _CLOSE * self.seconds(ranking[0])]
        finalists = close[:_FINALISTS]
        for _ in range(_ROUNDS if len(finalists) > 1 else 0):
            finalists.reverse()
            for settings in finalists:
                if self.seconds(settings) < math.inf:
                    self._run("play-off", settings)

    def _confirm(self, challenger: Settings) -> Speedup | None:
        """Measure the speed-up, or None if a trial fails. They take turns, so a drift favours neither."""
        logs: dict[Settings, dict[int, float]] = {self.own: {}, challenger: {}}
        for pair in range(self.pairs):
            for settings in (challenger, self.own) if pair % 2 else (self.own, challenger):
                if (seconds := self._run("confirm", settings)) is None:
                    return None
                logs[settings][pair] = math.log(seconds)
        gap = paired_gap(logs[self.own], logs[challenger])
        assert gap is not None and gap.low is not None and gap.high is not None
        return Speedup(math.exp(gap.mean), math.exp(gap.low), math.exp(gap.high))
