"""Find run folders, and read from each what a comparison needs. No state of a folder is an error."""

import contextlib
import functools
import json
import math
import os
import re
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm_quant.errors import InputError
from llm_quant.experiments.compare.history import History, read_history
from llm_quant.experiments.sweep.manifest import SUPERSEDED, read_manifest
from llm_quant.runs.folder import RunFolder
from llm_quant.runs.stages import SHAPING_THE_LOSS, STARTING_WEIGHTS, differing_in, own_hooks
from llm_quant.runs.upgrade import upgraded_config, upgraded_summary

COSTS = (
    "tokens_per_sec",
    "tflops",
    "mfu",
    "peak_memory_bytes",
    "state_bytes",
    "samples_per_sec",
    "step_time_s",
    "median_step_time_s",
)
UNKNOWN = "unknown"
HISTORY, VALIDATION = "earlier stages", "validation"  # among a run's settings
WHOLE = ("finished", "imported")  # the states of a run that is not known to have ended early
_SEED = re.compile(r"(?:^|[-_])seed[-_=]?(\d+)$")
_TIME = re.compile(r"-\d{8}-\d{6}(?:-\d+)?$")
_ENDINGS = ("finished", "stopped", "diverged", "failed", "imported")


@dataclass(frozen=True)
class Origin:
    """Of a run that was imported from another tool's log. See experiments/logs."""

    tool: str
    definitions: dict[str, str]  # by metric, where that tool's is not ours
    per_device: bool  # its tokens_per_sec


@dataclass
class Run:
    """`state` is the summary's status, or else running, interrupted, not started or damaged."""

    path: Path
    state: str
    problem: str = ""
    seed: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # what makes its variant; empty if unreadable
    precision: str = UNKNOWN
    native: bool | None = None
    native_recipe: bool = False  # whatever the dtype around its matmuls is
    hardware: str = UNKNOWN
    data: str = UNKNOWN
    params: float | None = None
    tokens: float | None = None  # that it is to train on
    validated_tokens: float | None = None  # that a validation predicts
    is_start_known: bool = True  # false where only the name of its starting weights is on record
    steps: float | None = None  # that it has done
    val_loss: float | None = None  # only of a finished or imported run
    loss: float | None = None  # of the last training step
    costs: dict[str, float] = field(default_factory=dict)
    origin: Origin | None = None

    @functools.cached_property
    def location(self) -> Path:
        """Absolute, with links as they are: a link's name is the one that the user chose."""
        return Path(os.path.normpath(self.path.absolute()))

    @property
    def name(self) -> str:
        """The folder's name without its seed or start time. `fp32/seed1` is named fp32."""
        path = self.location
        return visible(_SEED.sub("", _TIME.sub("", path.name)) or path.parent.name)

    @functools.cached_property
    def history(self) -> History:
        return read_history(RunFolder(self.path).metrics_file, number(self.settings.get("schedule.steps")))

    @property
    def outcome(self) -> str:
        ended_early = self.state not in WHOLE and self.steps
        step = f" at step {self.steps:,.0f}" if ended_early else ""
        return self.state + step + f" ({self.problem})" * bool(self.problem)


def visible(text: object) -> str:
    """On one line, and without the control characters and stray bytes that a file name may hold."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in str(text))


def number(value: Any) -> float | None:
    """None for all that is not a finite number."""
    return value if type(value) in (int, float) and abs(value) < 1e100 else None


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Run]:
    """A folder that is reached twice, by a link or by two arguments, counts once."""
    runs: dict[Path, Run] = {}
    for path in map(Path, paths):
        if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where permission is lacking)
            what = "is a file" if os.path.isfile(path) else "does not exist"  # noqa: PTH113
            raise InputError(f"{path} {what}. Give run folders, or folders that hold them.")
        found = _search(path, set())
        if not found:
            raise InputError(
                f"{path} holds no runs. `llm-quant train`, `sweep` and `parse-log --out` make them."
            )
        for run in found:
            runs.setdefault(run.path.resolve(), run)
    if not runs:
        raise InputError("There is nothing to compare. Give run folders, or folders that hold them.")
    return list(runs.values())


def _search(path: Path, seen: set[Path]) -> list[Run]:
    if (real := path.resolve()) in seen:
        return []
    seen.add(real)
    try:
        with os.scandir(path) as listing:
            entries = {entry.name: entry for entry in listing}
        if _is_run(path, entries):
            return [read_run(path)]
        folders = [name for name, entry in entries.items() if name[0] != "." and entry.is_dir()]
    except OSError as error:
        return [Run(path, "damaged", f"cannot be read: {error.strerror}", _seed_in_name(path))]
    if "sweep.json" in entries:
        folders = [name for name in folders if name != SUPERSEDED]
    found = [run for name in sorted(folders) for run in _search(path / name, seen)]
    if "sweep.json" in entries:
        found += _not_started(path, found)
    if not found and (seed := _seed_in_name(path)) is not None:
        return [Run(path, "not started", seed=seed)]
    return found


def _not_started(path: Path, found: list[Run]) -> list[Run]:
    """A sweep's point has no folder until it starts."""
    try:
        manifest = read_manifest(path)
    except InputError:
        return [Run(path / "sweep.json", "damaged", "the sweep's list of points cannot be read")]
    known = {run.path for run in found}
    points = (path / str(name) for name in (manifest.points if manifest else ()))
    return [Run(point, "not started", seed=_seed_in_name(point)) for point in points if point not in known]


def _is_run(path: Path, names: Container[str]) -> bool:
    """An exported model has a config.json too."""
    if "config.json" not in names or "metrics.jsonl" in names:
        return "metrics.jsonl" in names
    is_marked = "summary.json" in names or ".lock" in names
    return is_marked or b"run_folder_format" in RunFolder(path).config_file.read_bytes()


def _seed_in_name(path: Path) -> int | None:
    found = _SEED.search(path.name)
    return int(found[1]) if found else None


def read_run(path: Path) -> Run:
    folder = RunFolder(path)
    run = Run(path, "damaged", seed=_seed_in_name(path))
    try:
        record = folder.read_config()
        if record is None:
            run.problem = "no config.json"
            return run
        record = upgraded_config(folder, record)
        (_read_origin if "imported" in record else _read_config)(run, record)
    except InputError as error:
        is_newer = "newer llm-quant" in str(error)
        run.problem = "written by a newer llm-quant" if is_newer else "config.json cannot be read"
    except (KeyError, TypeError, AttributeError):
        run.problem = "config.json lacks the run's identity or seed"
    else:
        _read_summary(run, folder, record)
    return run


def _section(record: dict[str, Any], key: str) -> dict[str, Any]:
    return record[key] if isinstance(record.get(key), dict) else {}


def _read_origin(run: Run, record: dict[str, Any]) -> None:
    """A log tells neither its seed nor its settings, so each is a variant of its own."""
    imported = record["imported"]
    definitions = {visible(metric): visible(text) for metric, text in imported["definitions"].items()}
    per_device = imported["scope"].get("tokens_per_sec") == "per device"
    run.origin, run.seed = Origin(visible(imported["tool"]), definitions, per_device), None


def _read_config(run: Run, record: dict[str, Any]) -> None:
    identity = {**record["identity"]}
    seed = identity.pop("SEED")
    if type(seed) is not int:
        raise TypeError
    model, given, data = (_section(record, key) for key in ("model", "settings", "data"))
    run.seed = seed
    run.is_start_known = STARTING_WEIGHTS in identity or not identity.get("INIT_FROM")
    identity["INIT_FROM"] = identity.pop(STARTING_WEIGHTS, identity.get("INIT_FROM"))
    windows, length = (number(_section(record, "validation").get(key)) for key in ("windows", "length"))
    validation = None
    if windows is not None and length is not None:
        run.validated_tokens = windows * (length - 1)
        validation = f"{windows:,} windows of {length:,} tokens"
    run.settings = {
        # These leave the loss as it is, so they are no part of the identity, but they change the cost.
        **{f"model.{key}": model.get(key, False) for key in ("checkpoint", "activation_offload")},
        **identity,
        **{f"schedule.{key}": value for key, value in _section(record, "schedule").items()},
        **{f"layout.{key}": value for key, value in _section(record, "layout").items()},
        "COMPILE": record.get("compile", False),
        "TF32": record.get("tf32", False),
        "DETERMINISTIC": record.get("deterministic", False),
        "fp16": given.get("fp16"),
        "hooks": own_hooks(given),
        VALIDATION: validation,
        HISTORY: differing_in(record["earlier_stages"], SHAPING_THE_LOSS),
    }
    run.params = number(record.get("params"))
    run.data = visible(f"{data.get('source', UNKNOWN)}, tokenizer {data.get('tokenizer', UNKNOWN)}")
    with contextlib.suppress(KeyError, TypeError):
        factors = (record["schedule"]["steps"], record["global_batch"], record["seq_length"])
        run.tokens = math.prod(map(float, factors)) if all(map(number, factors)) else None
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        run.hardware = visible(_hardware(record["devices"])) or UNKNOWN
    with contextlib.suppress(KeyError, TypeError, AttributeError):
        if parts := record["precision"]:
            run.precision = visible(_precision(parts))
            run.native = all(part["native"] is True for part in parts)
            run.native_recipe = {part["native"] for part in parts if part["recipe"]} == {True}


def _hardware(devices: list[dict[str, Any]]) -> str:
    kinds = Counter(
        f"{device['name']}" + (f" ({device['threads']} thread(s))" if "threads" in device else "")
        for device in devices
    )
    return " + ".join(f"{count} × " * (count > 1) + kind for kind, count in sorted(kinds.items()))


def _precision(parts: list[dict[str, Any]]) -> str:
    """Such as `fp32`, or `int8 on bf16`."""
    stored = "/".join(sorted({part["stored"] for part in parts}))
    recipes = "/".join(dict.fromkeys(part["recipe"] for part in parts if part["recipe"]))
    return f"{recipes} on {stored}" if recipes else stored


def _read_summary(run: Run, folder: RunFolder, record: dict[str, Any]) -> None:
    summary = folder.read_summary()
    if summary is None and not folder.summary_file.exists():
        run.state = "running" if folder.is_running() else "interrupted"
        return
    if not isinstance(summary, dict) or summary.get("status") not in _ENDINGS:
        run.problem = "summary.json cannot be read"
        return
    summary = upgraded_summary(folder, record, summary)
    run.state, run.steps = summary["status"], number(summary.get("steps"))
    run.costs = {key: value for key in COSTS if (value := number(summary.get(key))) and value > 0}
    run.loss = number(summary.get("loss"))
    if run.state == "imported":
        run.val_loss = number(summary.get("val_loss"))
    if run.state != "finished":
        return
    loss, planned = summary.get("val_loss"), number(run.settings.get("schedule.steps"))
    if run.steps and planned and run.steps < planned:  # MAX_STEPS was raised, and that start did no step
        run.state = "stopped"
    elif json.dumps(loss).strip('"').lower() in ("nan", "inf", "infinity"):
        run.state = "diverged"
    elif loss is None:
        run.problem = "no validation loss"
    elif run.steps and summary.get("val_step", run.steps) != run.steps:
        run.problem = "not validated at its last step: run its command again"
    elif number(loss) is None:
        run.state, run.problem = "damaged", "val_loss in summary.json is not a number"
    else:
        run.val_loss = loss
        run.problem = "worse than guessing" * (summary.get("worse_than_guessing") is True)
