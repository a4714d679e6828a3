"""Group runs that differ only in their seed, and give each group a name of its own."""

import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from llm_quant.config.effects import defaults
from llm_quant.experiments.compare.precision import has_outdated_optimizer
from llm_quant.experiments.compare.runs import Origin, Run, visible
from llm_quant.runs.identity import BRANCH, CODE_PREFIX, EARLIER_HOOKS, HISTORY, assume_code
from llm_quant.runs.revisions import OPTIMIZER_REVISION, REVISIONS

T = TypeVar("T")
FINGERPRINTS = ("DATA", "TOKENIZER")
_SAID_TWICE = ("layout.data", "layout.world_size", "schedule.switches")  # by the summary and the schedule


@dataclass
class Variant:
    label: str
    runs: list[Run]  # one for each seed
    repeats: list[Run] = field(default_factory=list)  # further runs of those seeds, which are no new evidence

    @property
    def settings(self) -> dict[str, Any]:
        return self.example.settings

    @property
    def example(self) -> Run:
        return next((run for run in self.runs if run.settings), self.runs[0])

    @property
    def origin(self) -> Origin | None:
        return self.example.origin

    @property
    def scale(self) -> tuple[float, float]:
        """The numbers of parameters and of tokens, with 0 for what is unknown."""
        return self.example.params or 0, self.example.tokens or 0

    @property
    def losses(self) -> dict[int, float]:
        return {
            run.seed: run.val_loss for run in self.runs if run.seed is not None and run.val_loss is not None
        }

    @property
    def diverged(self) -> int:
        return sum(run.state == "diverged" for run in self.runs)

    @property
    def dropped(self) -> list[str]:
        return sorted({path for run in self.runs for path in run.dropped})

    @property
    def has_failed_to_learn(self) -> bool:
        return bool(self.diverged) or any(run.problem == "worse than guessing" for run in self.runs)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def group_variants(runs: list[Run]) -> list[Variant]:
    for run, code in zip(runs, assume_code([run.settings for run in runs]), strict=True):
        run.settings, run.is_code_assumed = run.settings | code, bool(code)
    readable = (run for run in runs if run.settings)
    groups = list(grouped(readable, lambda run: json.dumps(run.settings, sort_keys=True)).values())
    # The same settings and seeds under another name, or in another place, are meant as a second variant.
    for key in (lambda run: run.name, lambda run: run.location.parent):
        groups = [part for group in groups for part in _split_if_seeds_repeat(group, key)]
    groups += _adopt([run for run in runs if not run.settings and not run.origin], groups)
    groups += [[run] for run in runs if run.origin]
    variants = [_variant(group) for group in groups]
    _make_labels_distinct(variants)
    return variants


def _split_if_seeds_repeat(group: list[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    return [group] if len({run.seed for run in group}) == len(group) else list(grouped(group, key).values())


def _place(run: Run) -> Hashable:
    return run.location.parent, run.name


def _adopt(unreadable: list[Run], groups: list[list[Run]]) -> list[list[Run]]:
    """Add each run without settings to the variant that its folder names, and return the rest, grouped."""
    homes = defaultdict(list)
    for group in groups:
        for place in set(map(_place, group)):
            homes[place].append(group)
    rest = []
    for place, runs in grouped(unreadable, _place).items():
        if len(homes[place]) == 1:
            homes[place][0].extend(runs)
        else:
            rest.append(runs)
    return rest


def _variant(group: list[Run]) -> Variant:
    variant = Variant(_shared_name(sorted({run.name for run in group})), [])
    group = sorted(group, key=lambda run: (run.seed is None, run.seed or 0))
    for runs in grouped(group, lambda run: run.path if run.seed is None else run.seed).values():
        # A retry replaces a run without a result, but no retry hides a divergence.
        runs.sort(key=lambda run: (run.state == "diverged", run.val_loss is not None, run.path.name))
        variant.runs.append(runs.pop())
        variant.repeats += runs
    return variant


def _shared_name(names: list[str]) -> str:
    """Return one name for several: `try1` and `try2` give `try`."""
    stems = {re.sub(r"[-_ .]?\d+$", "", name) for name in names}
    if len(names) > 1 and len(stems) == 1 and all(stems):
        return stems.pop()
    return " + ".join(names) if len(names) < 3 else f"{names[0]} + {len(names) - 1} more"


def _make_labels_distinct(variants: list[Variant]) -> None:
    for tell_apart in (_by_precision, _by_folder, _by_settings):
        for clash in grouped(variants, lambda variant: variant.label).values():
            if len(clash) > 1 and len(set(labels := tell_apart(clash))) > 1:
                for variant, label in zip(clash, labels, strict=True):
                    variant.label = label
    taken = {variant.label for variant in variants}
    for label, (_, *others) in grouped(variants, lambda variant: variant.label).items():
        numbered = (f"{label} #{number}" for number in itertools.count(2))
        for variant in others:
            variant.label = next(name for name in numbered if name not in taken)


def _by_precision(clash: list[Variant]) -> list[str]:
    return [f"{variant.label} ({variant.example.precision})" for variant in clash]


def _by_folder(clash: list[Variant]) -> list[str]:
    folders = [variant.example.location.parent for variant in clash]
    root = os.path.commonpath(folders)
    return [
        visible(folder.relative_to(root) / variant.label) if str(folder) != root else variant.label
        for folder, variant in zip(folders, clash, strict=True)
    ]


def _by_settings(clash: list[Variant]) -> list[str]:
    first = clash[0].settings
    varying = dict.fromkeys(key for each in clash for key in changed(each.settings, first))
    return [", ".join([each.label, *_describe(each.settings, varying)]) for each in clash]


def differences(variant: Variant, other: Variant) -> list[str]:
    """Return the variant's settings that the other does not share, as KEY=VALUE."""
    return _describe(variant.settings, changed(variant.settings, other.settings))


def changed(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    return [key for key in {**ours, **theirs} if ours and theirs and ours.get(key) != theirs.get(key)]


def _describe(settings: dict[str, Any], keys: Iterable[str]) -> list[str]:
    shown = {key: (defaults() | settings).get(key) for key in keys if settings and key not in _SAID_TWICE}
    shown = {key: each for key, each in shown.items() if key not in REVISIONS or _predates(settings, key)}
    dtypes = {key: str(value) for key, value in settings.items() if key.endswith("_dtype")}
    if shown.keys() >= dtypes.keys() and len(set(dtypes.values())) == 1:
        shown = {"model.dtype" if key in dtypes else key: value for key, value in shown.items()}
    return [visible(_setting(key, value)) for key, value in shown.items()]


def _predates(settings: dict[str, Any], revision: str) -> bool:
    return has_outdated_optimizer(settings) if revision == OPTIMIZER_REVISION else revision in settings


def describe_history(segments: Any) -> str:
    """Describe a run's earlier segments, as in `schedule changed after step 20`."""
    changes = (
        f"{' and '.join(key for key in each if key != 'last_step')} changed after step {each['last_step']}"
        for each in segments or ()
    )
    return ", ".join(changes) or "unchanged throughout"


def _describe_branch(branch: dict[str, Any]) -> str:
    then = {key: defaults().get(key) if value is None else value for key, value in branch["before"].items()}
    before = ", ".join(_setting(key, value) for key, value in then.items())
    return f"branched after step {branch['step']}" + (f" (until then: {before})" if before else "")


def _setting(key: str, value: Any) -> str:
    if key == "quantization" and isinstance(value, dict):
        recipes = {part: each.get("name") if isinstance(each, dict) else each for part, each in value.items()}
        return ", ".join(f"quantization.{part}={name}" for part, name in recipes.items()) or "no quantization"
    if key == "quantization_schedule" and isinstance(value, dict):
        entries = (f"after {when}: {_setting('quantization', each)}" for when, each in value.items())
        return ", ".join(entries) or "no quantization_schedule"
    if key == BRANCH:
        return _describe_branch(value) if isinstance(value, dict) else "not a branch"
    if key == HISTORY:
        return describe_history(value)
    if key == EARLIER_HOOKS:
        return describe_history(value) if value else "the same hooks throughout"
    if key in REVISIONS:
        return f"{key.removesuffix('.revision')} before its correction"
    if key.startswith(CODE_PREFIX):
        setting = key.removeprefix(CODE_PREFIX)
        return f"{setting} with code {str(value)[:8]}" if value else f"{setting} with no code on record"
    return f"{key}={str(value)[:8] if key in FINGERPRINTS else value}"
