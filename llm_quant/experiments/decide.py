"""Train a sweep in rounds, and give a further seed only to the variants whose verdict is open."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from llm_quant.errors import InputError
from llm_quant.experiments.compare import Comparison, Result, compare
from llm_quant.experiments.compare.caveats import labels
from llm_quant.experiments.compare.comparison import no_such_baseline
from llm_quant.experiments.compare.variants import Variant, grouped
from llm_quant.experiments.sweep.grid import Candidate

Train = Callable[[Sequence[Candidate], Path], None]  # returns once all have finished or diverged


def more_seeds(seeds: list[int], count: int) -> list[int]:
    """Extend `seeds` with the next higher numbers, until there are `count`."""
    later = itertools.count(max(seeds, default=0) + 1)
    return [*seeds, *itertools.islice(later, max(count - len(seeds), 0))]


def until_decided(
    candidates: Sequence[Candidate],
    out: Path,
    train: Train,
    first: int,
    tell: Callable[[str], None],
    is_open: Callable[[Result], bool] = lambda result: result.is_open,
    **judging: Any,
) -> Comparison:
    """Train each variant on the `first` seeds of `candidates`, and add one while its verdict is open.

    A round looks only at the runs of the rounds so far, so a resumed sweep retraces its decisions.
    """
    waiting = grouped(candidates, lambda each: each.variant)
    if len(waiting) < 2:
        raise InputError("There is only one variant, and so no verdict to decide. Add another to the sweep.")
    if (baseline := judging.get("baseline")) is not None and baseline not in waiting:
        raise no_such_baseline(baseline, list(waiting))
    seeds = list(dict.fromkeys(each.seed for each in candidates))
    done: dict[str, Candidate] = {}
    due = [each for each in candidates if each.seed in seeds[:first]]

    def name_of(variant: Variant) -> str:
        return done[variant.example.path.name].variant

    while due:
        train(due, out)
        done |= {each.name: each for each in due}
        if baseline is not None:  # by its latest run, since one with since-edited hooks is another variant
            latest = [each.name for each in waiting[baseline] if each.name in done][-1]
            judging["baseline"] = str(out / latest)
        comparison = compare(*(out / name for name in done), **judging)
        wanted, unsettled = set(), list(filter(is_open, comparison.results))
        for result in unsettled:
            pair = [waiting[name_of(each)] for each in (result.variant, result.baseline)]
            shared = (runs for runs in grouped(itertools.chain(*pair), lambda run: run.seed).values())
            untried = (runs for runs in shared if len(runs) == 2 and any(r.name not in done for r in runs))
            wanted |= {run.name for run in next(untried, ())}
        due = [each for each in candidates if each.name in wanted - done.keys()]
        if unsettled:
            tell(f"{'Still open' if due else 'Open, with no seed left to add'}: {labels(unsettled)}.")
    if short := [each for each in comparison.results if each.is_short and each.is_within is None]:
        tell(f"Too short for a verdict, which takes more steps and not more seeds: {labels(short)}.")
    return comparison
