"""What would make a run fit: on the ranks at hand, from the least change to the most, then on more."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from llm_quant.errors import InputError
from llm_quant.experiments.plan.estimate import ERROR, Planner
from llm_quant.experiments.plan.memory_saving import MemorySaving, allows, combinations
from llm_quant.experiments.plan.settings import Settings

Offer = dict[str, Any]  # docs/planning.md explains the keys
_Fit = tuple[MemorySaving, Settings]

_SHOWN = 4
_MOST_RANKS = 4096
_NO_HELP = 0.99  # stop doubling the ranks once the lowest peak stays above this share of the last one


def alternatives(planner: Planner, limit: int) -> list[Offer]:
    """Return the changes to the planner's run that would keep a rank within `limit` bytes."""
    return _Advice(planner, limit).offers()


class _Advice:
    def __init__(self, planner: Planner, limit: int) -> None:
        self._own, self._limit = planner, limit
        self._ranks = planner.own.layout.world_size
        self._planner = functools.cache(self._planner_with)
        # STEP_IN_BACKWARD rules out accumulation and more ranks, so the search starts without it.
        self._plain = MemorySaving()

    def _planner_with(self, saving: MemorySaving) -> Planner:
        return self._own.with_config(saving.apply(self._own.setup.config)[0])

    def offers(self) -> list[Offer]:
        as_given = MemorySaving(step_in_backward=bool(self._own.setup.config.step_in_backward))
        for saving in dict.fromkeys([as_given, self._plain]):
            peaks = self._peaks(saving, self._ranks)
            if found := self._by_layout(saving, peaks):
                return found
        found = self._with_memory_saving(peaks)
        return found + self._on_more_ranks(min(peaks.values(), default=0))[: 1 if found else _SHOWN]

    def _peaks(self, saving: MemorySaving, ranks: int) -> dict[Settings, int]:
        planner = self._planner(saving)
        return {each: planner.memory(each).peak for each in planner.variations(ranks)}

    def _by_layout(self, saving: MemorySaving, peaks: dict[Settings, int]) -> list[Offer]:
        """Offer the fastest fit in each layout, the fastest first."""
        best: dict[tuple, Settings] = {}
        for settings in sorted((each for each in peaks if peaks[each] <= self._limit), key=self._own.cost):
            best.setdefault(settings.division, settings)
        return [self._offer(saving, settings) for settings in list(best.values())[:_SHOWN]]

    def _on_more_ranks(self, lowest: float) -> list[Offer]:
        ranks, earlier = self._ranks, math.inf
        while ranks < _MOST_RANKS and lowest <= _NO_HELP * earlier:
            ranks *= 2
            peaks = self._peaks(self._plain, ranks)
            if found := self._by_layout(self._plain, peaks):
                return found
            earlier, lowest = lowest, min(peaks.values(), default=math.inf)
        return []

    def _with_memory_saving(self, peaks: dict[Settings, int]) -> list[Offer]:
        """Offer settings that save memory, then those with a smaller batch, then adapters.

        They are tried on the layouts that come nearest to fitting.
        """
        config = self._own.setup.config
        nearest = list(dict.fromkeys(each.division for each in sorted(peaks, key=peaks.__getitem__)))[:_SHOWN]
        layouts = sorted((each for each in peaks if each.division in nearest), key=self._own.cost)
        found = self._least_harmful(combinations(config), layouts)

        # A step in backward cannot accumulate, so its micro-batch is the whole batch.
        smaller = [
            replace(each, layout=replace(each.layout, accumulation=1))
            for each in sorted(layouts, key=lambda each: -each.micro_batch)
            if each.layout.accumulation > 1
        ]
        milder = [
            each
            for each in [MemorySaving(step_in_backward=True), *combinations(config)]
            if each.step_in_backward and not any(each.includes(saving) for saving, _ in found)
        ]
        found += self._least_harmful(milder, smaller)

        if config.init_from or not found:
            found += self._least_harmful(combinations(config, adapters=True), layouts)
        return [self._offer(*each) for each in found]

    def _least_harmful(self, savings: list[MemorySaving], candidates: list[Settings]) -> list[_Fit]:
        """Find the first savings that fit. If each is a close call, add the first that fits with room."""
        found = list(itertools.islice(self._fits(savings, candidates, self._limit), _SHOWN // 2))
        safe = int((1 - ERROR) * self._limit)
        if all(self._planner(saving).memory(settings).peak > safe for saving, settings in found):
            found += itertools.islice(self._fits(savings, candidates, safe), 1 if found else 0)
        return found

    def _fits(self, savings: list[MemorySaving], candidates: list[Settings], limit: int) -> Iterator[_Fit]:
        """Yield each saving with its first candidate that fits, but none that only adds to an earlier one."""
        found: list[MemorySaving] = []
        for saving in (each for each in savings if not any(map(each.includes, found))):
            try:
                planner = self._planner(saving)
            except InputError:  # the model or its recipes cannot take stored weights or adapters
                continue
            allowed = (each for each in candidates if allows(planner.setup.config, each))
            if fitting := next((each for each in allowed if planner.memory(each).peak <= limit), None):
                found.append(saving)
                yield saving, fitting

    def _offer(self, saving: MemorySaving, settings: Settings) -> Offer:
        setup, changes = self._own.setup, saving.changes
        batch, own_batch = settings.layout.global_batch, setup.layout.global_batch
        if batch != own_batch:
            changes.append(f"a global batch of {batch:,}, not {own_batch:,}")
        return {
            **self._planner(saving).describe(settings, self._limit),
            "set": settings.overrides(setup) + saving.apply(setup.config)[1],
            "trains_adapters": saving.adapters,
            "changes": changes,
            "changes_losses": bool(changes),
        }
