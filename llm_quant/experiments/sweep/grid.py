"""From config files and sweep files to named points. Nothing here checks a point's settings."""

import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import isfunction
from pathlib import Path
from typing import Any

import torch

from llm_quant import compat, values
from llm_quant.config.overrides import Override
from llm_quant.config.places import find_places, placed
from llm_quant.config.source import Source, run_source
from llm_quant.errors import InputError, did_you_mean
from llm_quant.precision.formats.dtypes import dtype_name
from logging_hooks.redaction import holds_secret, is_secret, remember_secrets

_NAMES = ("base", "settings", "axes", "exclude")
_MOST_POINTS = 100_000
_VAGUE = ("type", "size", "stage", "mode")
_LONGEST_NAME = 200  # in bytes; a file name may have 255

Settings = dict[str, Any]


@dataclass(frozen=True)
class Candidate:
    name: str
    config: Path
    overrides: tuple[str, ...]
    ranks: int | None
    slurm: Settings = field(default_factory=dict)  # where the point differs from the site
    seed: int | None = None  # of an axis

    @property
    def variant(self) -> str:
        return self.name.removesuffix(f"-seed{self.seed}")


@dataclass(frozen=True)
class _Choice:
    """One value of an axis."""

    value: Any  # as `exclude` sees it
    label: str
    settings: Settings
    stored_label: str | None = None  # in a sweep folder of format 1, which has only the key's last part


@dataclass(frozen=True)
class _Grid:
    """What one file asks for. A plain config is a grid without axes."""

    label: str
    bases: dict[Path, str]  # each with its part of a point's name
    settings: Settings = field(default_factory=dict)
    axes: dict[str, list[_Choice]] = field(default_factory=dict)
    exclude: Callable[[Settings], bool] = lambda point: False


def read_grid(
    files: Sequence[Path],
    overrides: Sequence[str] = (),
    seeds: Sequence[int] = (),
    ranks: int | None = None,
    stored: Collection[str] = (),
) -> list[Candidate]:
    """List the runs seed by seed, so that every variant has a result early and speed drifts for all alike.

    A variant that is among the `stored` runs keeps its name.
    """
    kept = {re.sub(r"-seed\d+$", "", name) for name in stored}
    compat.install()
    given = {each.key: each.value for each in map(Override.parse, overrides)}
    remember_secrets(given)
    if ranks is not None:
        given["ranks"] = ranks
    found = []
    for path, label in zip(files, _file_labels(files), strict=True):
        source = run_source(path, ())
        try:
            is_sweep = "axes" in source.values or ("base" in source.values and "model" not in source.values)
            grid = _read_sweep(source, label, len(files) > 1) if is_sweep else _Grid(label, {path: label})
            found += _expand(grid, given, seeds, kept)
        except InputError as error:
            raise placed(error, find_places(source), path) from None
        _check_size("The files", len(found))
    for name, count in Counter(point.name.lower() for _, point in found).items():
        if count > 1:
            raise InputError(
                f"{count} runs are called {name}. List each file, seed and value once, and give "
                'values that look alike names of their own, as in {"KEY": {"first": ..., "second": ...}}.'
            )
    return [point for _, point in sorted(found, key=lambda each: each[0])]


def _check_size(what: str, count: int) -> None:
    if count > _MOST_POINTS:
        raise InputError(f"{what} give {count:,} runs, and a sweep takes {_MOST_POINTS:,}. Split it.")


def _file_labels(files: Sequence[Path]) -> list[str]:
    stems = Counter(path.stem for path in {path.resolve() for path in files})
    return [f"{p.resolve().parent.name}-{p.stem}" if stems[p.stem] > 1 else p.stem for p in files]


def _read_sweep(source: Source, label: str, is_one_of_many: bool) -> _Grid:
    defined = source.values
    in_functions = {name for each in defined.values() if isfunction(each) for name in each.__code__.co_names}
    for name in sorted(defined.keys() - _NAMES - source.read - in_functions):
        if not callable(defined[name]) or did_you_mean(name, _NAMES):
            hint = did_you_mean(name, _NAMES) or f' To set it for every run: settings = {{"{name}": ...}}.'
            if name.upper() in ("SEED", "SEEDS"):
                hint = ' Seeds are an axis: axes = {"SEED": [1, 2, 3]}.'
            raise InputError(f"{name} is not read: a sweep file has {', '.join(_NAMES)}.{hint}")
    base = defined.get("base")
    names = list(base) if isinstance(base, list | tuple) and base else [base]
    if not all(isinstance(name, str | os.PathLike) for name in names):
        raise values.refuse("base", base, "a config file, or a list of them, relative to this file")
    paths = [source.path.parent / values.text("base", name) for name in names]
    for path in paths:
        if not path.is_file():
            raise InputError(f"base: there is no {path}. A relative path starts at the sweep file's folder.")
    prefix = [label] if is_one_of_many else []
    bases = {
        path: "-".join([*prefix, own] if len(paths) > 1 else prefix)
        for path, own in zip(paths, _file_labels(paths), strict=True)
    }
    written = values.options("axes", defined.get("axes", {}))
    axes = {key: _read_axis(key, axis, defined) for key, axis in written.items()}
    settings = values.options("settings", defined.get("settings", {}))
    exclude = _read_exclude(defined.get("exclude", []), axes, [path.stem for path in paths])
    return _Grid(label, bases, settings, axes, exclude)


def _read_axis(key: str, axis: Any, defined: Settings) -> list[_Choice]:
    if isinstance(axis, Iterable) and not isinstance(axis, str | bytes | set | Mapping):
        axis = list(itertools.islice(axis, _MOST_POINTS + 1))  # it may be endless
        if len(axis) > _MOST_POINTS:
            raise InputError(
                f"axes[{key!r}] has over {_MOST_POINTS:,} values, which is more than a sweep takes. Split it."
            )
    if not isinstance(axis, list if key == "SEED" else list | Mapping) or not axis:
        wanted = "a list of values" if key == "SEED" else "a list of values, or a dict of named ones"
        raise values.refuse(f"axes[{key!r}]", axis, wanted)
    if key == "SEED":
        return [_Choice(seed, "", {key: values.whole(0)(key, seed)}) for seed in axis]
    if isinstance(axis, list):
        if is_secret(key) or holds_secret([f"{key}={value!r}" for value in axis], defined):
            raise InputError(f"axes[{key!r}] would put a secret in a folder's name. Give its values names.")
        short, last = _short(key), key.rpartition(".")[2]
        return [
            _Choice(value, f"{short}={text}", {key: value}, f"{key if last in _VAGUE else last}={text}")
            for value, text in ((value, _show(_plain(key, value))) for value in axis)
        ]
    if holds_secret([str(name) for name in axis], defined):
        raise InputError(f"axes[{key!r}] would put a secret in a folder's name. Give its values other names.")
    # {"int8": {"quantization": "int8"}} sets keys of its own; {"short": 128} sets the axis's key.
    return [
        _Choice(name, str(name), values.options(f"axes[{key!r}][{name!r}]", value))
        if isinstance(value, Mapping)
        else _Choice(name, str(name), {key: value})
        for name, value in axis.items()
    ]


def _short(key: str) -> str:
    """Shorten a key to what still says what is set. What follows `quantization` is one pattern."""
    name, _, rest = key.partition(".")
    if name == "quantization" and rest:
        return rest.replace("*", "all")
    last = key.rpartition(".")[2]
    return key if last in _VAGUE or last.isdecimal() else last


def _show(value: Any) -> str:
    if isinstance(value, dict):
        return "+".join(f"{name}={_show(each)}" for name, each in value.items()) or "None"
    if isinstance(value, list | tuple):
        return "+".join(map(_show, value))
    return f"{value:.6g}" if isinstance(value, float) else str(value).rstrip("/").rpartition("/")[2]


def _read_exclude(
    exclude: Any, axes: dict[str, list[_Choice]], bases: list[str]
) -> Callable[[Settings], bool]:
    if callable(exclude):
        return exclude
    if not isinstance(exclude, list | tuple):
        raise values.refuse("exclude", exclude, "a list of dicts, or a function of a run's values")
    known = {"base": bases, **{key: [choice.value for choice in axis] for key, axis in axes.items()}}
    for index, rule in enumerate(exclude):
        for key, value in values.options(f"exclude[{index}]", rule, known).items():
            if value not in known[key]:
                raise values.refuse(f"exclude[{index}][{key!r}]", value, f"one of {known[key]}")
    return lambda point: any(all(point.get(key) == each for key, each in rule.items()) for rule in exclude)


def _expand(
    grid: _Grid, given: Settings, seeds: Sequence[int], kept: set[str]
) -> list[tuple[int, Candidate]]:
    """Return each point of a grid, with the index of its seed among the seeds."""
    bases, settings, axes = grid.bases, grid.settings, grid.axes
    if seeds:
        axes = {**axes, "SEED": _read_axis("SEED", seeds, {})}
        settings = {key: value for key, value in settings.items() if key != "SEED"}
    _refuse_overlap(axes, settings, given)
    _check_size("axes", len(bases) * math.prod(map(len, axes.values())))
    places = {choice.settings["SEED"]: place for place, choice in enumerate(axes.get("SEED", ()))}
    points = []
    for path, choices in itertools.product(bases, itertools.product(*axes.values())):
        chosen = dict(zip(axes, choices, strict=True))
        try:
            if grid.exclude({"base": path.stem, **{key: choice.value for key, choice in chosen.items()}}):
                continue
        except Exception as error:
            raise InputError(f"exclude failed: {type(error).__name__}: {error}") from None
        name = _name(grid, path, [choice.stored_label or choice.label for choice in choices])
        if name not in kept:
            name = _name(grid, path, [choice.label for choice in choices])
        seed = chosen["SEED"].settings["SEED"] if "SEED" in chosen else None
        name += "" if seed is None else f"-seed{seed}"
        if len(name.encode()) > _LONGEST_NAME:
            raise InputError(f"the name {name} is too long for a folder. Give the axes' values short names.")
        varied = {key: value for choice in choices for key, value in choice.settings.items()}
        shared = {key: value for key, value in settings.items() if key not in given and key not in varied}
        points.append((places.get(seed, 0), _candidate(name, path, {**shared, **given, **varied}, seed)))
    if not points:
        raise InputError("exclude leaves no run.")
    return points


def _name(grid: _Grid, base: Path, labels: list[str]) -> str:
    text = "-".join(filter(None, [grid.bases[base], *labels])) or grid.label
    return re.sub(r"[^\w.=+-]+", "_", text).lstrip("._-") or "point"


def _refuse_overlap(axes: dict[str, list[_Choice]], settings: Settings, given: Settings) -> None:
    """Refuse a key that is set twice, as one value would be lost. Only `settings` may be overridden."""
    owners = dict.fromkeys(given, "the command line")
    for name, axis in axes.items():
        if name in settings and all(name in choice.settings for choice in axis):
            raise InputError(f"{name} is set by both settings and the axis {name}. Keep one.")
        for key in {key for choice in axis for key in choice.settings}:
            if key in owners:
                raise InputError(f"{key} is set by both {owners[key]} and the axis {name}. Keep one.")
            owners[key] = f"the axis {name}"


def _candidate(name: str, config: Path, settings: Settings, seed: int | None) -> Candidate:
    if (ranks := settings.pop("ranks", None)) is not None:
        ranks = values.whole(1)("ranks", ranks)
    slurm = values.options("slurm", settings.pop("slurm", {}))
    for key in [key for key in settings if key.startswith("slurm.")]:
        slurm[key.removeprefix("slurm.")] = settings.pop(key)
    overrides = tuple(as_override(key, value) for key, value in settings.items())
    return Candidate(name, config, overrides, ranks, slurm, seed)


def as_override(key: str, value: Any) -> str:
    """Return the argument of `--set` that gives exactly this value."""
    value = _plain(key, value)
    for text in (f"{key}={value}", f"{key}={value!r}"):
        if text.isprintable() and Override.parse(text).value == value:
            return text
    raise _not_plain(key, value)


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(f"{key}.{name}", each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_plain(key, each) for each in value)
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    home = getattr(value, "__module__", "")
    if key.endswith(".type") and home.startswith(("torch.optim.", "llm_quant.models", "titans.")):
        return value.__name__
    if hasattr(value, "tolist"):  # NumPy's numbers
        return value.tolist()
    if not isinstance(value, str | int | float | None):
        raise _not_plain(key, value)
    return value


def _not_plain(key: str, value: Any) -> InputError:
    return InputError(
        f"{key} = {value!r}: a sweep sets finite numbers, text, and lists and dicts of them. "
        "Build other objects in the base config, from a constant that the sweep sets."
    )
