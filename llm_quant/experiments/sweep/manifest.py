"""The sweep's folder, and sweep.json in it: the points, and the SLURM arrays that were written for them."""

import dataclasses
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from llm_quant.errors import InputError, check_format, parsing
from llm_quant.runs.folder import write_json
from llm_quant.runs.log import SWEEP_FILE, log_of

FORMAT = 2  # format 1 has no seed_budget
MOST_SEEDS = 100  # that a budget may be
SUPERSEDED = "superseded"  # holds the points' folders from before the sweep was lengthened
OWN_NAMES = (SWEEP_FILE, "logs", "snapshots", "slurm", SUPERSEDED)


@dataclass(frozen=True)
class Point:
    """One run of the sweep, as planned. Messages and the manual call it a run."""

    name: str
    config: str  # in the folder of snapshots
    overrides: list[str]  # `$NAME` stands for one that holds a secret, and travels in that variable
    ranks: int
    steps: int
    signature: str  # equal for two points that are the same run


@dataclass
class Array:
    job_name: str  # the queue is searched by name, which also finds a script that was submitted by hand
    points: list[str]  # by task index
    job_id: str | None = None


@dataclass
class Manifest:
    path: Path  # the sweep's folder
    group: str = ""  # in W&B
    points: dict[str, Point] = field(default_factory=dict)
    arrays: list[Array] = field(default_factory=list)
    seed_budget: int | None = None  # once seeds have been added by looking at the results

    @property
    def snapshots(self) -> Path:
        return self.path / "snapshots"

    def log(self, name: str) -> Path:
        return log_of(self.path / name)

    def write(self) -> None:
        content = {
            "sweep_format": FORMAT,
            "group": self.group,
            "seed_budget": self.seed_budget,
            "points": [dataclasses.asdict(point) for point in self.points.values()],
            "arrays": [dataclasses.asdict(array) for array in self.arrays],
        }
        write_json(self.path / SWEEP_FILE, content)


def read_manifest(path: Path) -> Manifest | None:
    """Read sweep.json, or return None if no sweep was planned in this folder."""
    file = path / SWEEP_FILE
    if not file.exists():
        return None
    advice = "Delete it and run `sweep` again: the runs are kept."
    with parsing(f"{file} is damaged, or is not a sweep's. {advice}"):
        content = json.loads(file.read_bytes())
        check_format(path, int(content["sweep_format"]), FORMAT)
        points = {each["name"]: Point(**each) for each in content["points"]}
        arrays = [Array(**each) for each in content["arrays"]]
        manifest = Manifest(path, content["group"], points, arrays, content.get("seed_budget"))
        try:
            _check(manifest)
        except UnicodeEncodeError:
            raise InputError(f"This locale cannot spell the names in {file}. Set PYTHONUTF8=1.") from None
    return manifest


def _check(manifest: Manifest) -> None:
    """Raise ValueError for a manifest that was edited badly. Each name in it becomes a folder's."""
    points, arrays = manifest.points.values(), manifest.arrays
    names = [*manifest.points, *(name for array in arrays for name in array.points)]
    texts = [manifest.group, *names, *(array.job_name for array in arrays)]
    if not (
        all(type(text) is str for text in texts)
        and all(type(point.steps) is int for point in points)
        and manifest.seed_budget in (None, *range(3, MOST_SEEDS + 1))
        and all(re.fullmatch(rb"[^./\0][^/\0]*", os.fsencode(name)) for name in names)
    ):
        raise ValueError
