"""A sweep's points as sbatch arrays: one for each shape of resources, split at the cluster's limit."""

import logging
import os
import re
import secrets
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from llm_quant.data.cache import cache_folder
from llm_quant.errors import InputError, RunError, counted
from llm_quant.experiments.slurm import client
from llm_quant.experiments.slurm.script import render, requeue_options
from llm_quant.experiments.slurm.site import Resources, Site
from llm_quant.experiments.sweep.manifest import Array, Manifest, Point
from llm_quant.runs.log import SUBMITTED, mark

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Script:
    path: Path
    array: Array
    resources: Resources
    options: list[str]


def write_scripts(
    manifest: Manifest, points: Sequence[Point], resources: Mapping[str, Resources], site: Site
) -> list[Script]:
    limit = site.array_limit or client.array_limit()
    if limit == 0:
        raise InputError("This cluster allows no job arrays. Submit each config with slurm/train.sbatch.")
    shapes = defaultdict(list)
    for point in points:
        shapes[resources[point.name]].append(point)
    _tell_what_is_not_asked([shape.site for shape in shapes])
    scripts = [
        _write(manifest, members[start : start + limit], shape)
        for shape, members in shapes.items()
        for start in range(0, len(members), limit)
    ]
    manifest.write()
    return scripts


def submit(manifest: Manifest, scripts: Sequence[Script], variables: Mapping[str, str]) -> Iterator[Script]:
    """Submit the scripts, and yield each once SLURM has taken it."""
    previous = ""
    for script in scripts:
        # SLURM throttles each array apart, so only one may run at a time.
        after = [f"--dependency=afterany:{previous}"] if previous and script.resources.site.throttle else []
        logs = [manifest.log(name) for name in script.array.points]
        sizes = [log.stat().st_size if log.exists() else 0 for log in logs]
        for log in logs:  # first, since a task may start at once
            mark(log, f"{SUBMITTED} {script.path.name}")
        try:
            # The options once more, or SBATCH_* variables would win over the script's.
            previous = client.sbatch(script.path, [*script.options, *after], variables)
        except RunError as error:
            for log, size in zip(logs, sizes, strict=True):
                os.truncate(log, size)
            raise InputError(
                f"{script.path}: {error} Correct the site's settings, or wait for room in the queue, "
                "and run the same command: it submits only what is left."
            ) from None
        script.array.job_id = previous
        manifest.write()
        yield script


def _tell_what_is_not_asked(sites: list[Site]) -> None:
    nouns = dict(gpus="GPU", memory="memory", partition="partition", time="time limit", cpus="cores")
    if missing := [name for name in nouns if not any(getattr(site, name) for site in sites)]:
        logger.warning(
            f"The jobs ask for no {', no '.join(nouns[name] for name in missing)}, so the cluster's defaults "
            f"apply. Set them in a --site file, or with {', '.join(f'--{name}' for name in missing)}."
        )


def _write(manifest: Manifest, points: Sequence[Point], resources: Resources) -> Script:
    site, number = resources.site, len(manifest.arrays) + 1
    while (folder := manifest.path / "slurm" / f"array{number}").exists():
        number += 1
    folder.mkdir(parents=True)
    for index, point in enumerate(points):  # SLURM can name a log only by its task's index
        (folder / f"{index}.log").symlink_to(os.path.relpath(manifest.log(point.name), folder))
    label = re.sub(r"[^A-Za-z0-9_.-]+", "_", manifest.path.resolve().name)[:24]
    array = Array(f"{label}-{number}-{secrets.token_hex(3)}", [point.name for point in points])
    options = [
        f"--job-name={array.job_name}",
        f"--array=0-{len(points) - 1}" + (f"%{site.throttle}" if site.throttle else ""),
        *resources.sbatch_options(),
        f"--output={str(folder.absolute()).replace('%', '%%')}/%a.log",
        *requeue_options(site.save_seconds),
        "--export=ALL",
    ]
    about = f"{counted(len(points), 'run')} of a sweep, written by `llm-quant sweep`. Each task trains one."
    path = folder.with_suffix(".sbatch")
    path.write_text(render(about, options, _body(manifest, points, site)), "utf-8", "surrogateescape")
    manifest.arrays.append(array)
    return Script(path, array, resources, options)


def _body(manifest: Manifest, points: Sequence[Point], site: Site) -> str:
    quote = shlex.quote
    cases = []
    for index, point in enumerate(points):
        settings = " ".join(f"--set {quote(each)}" for each in point.overrides)
        cases.append(
            f"    {index}) name={quote(point.name)} config={quote(point.config)} settings=({settings}) ;;"
        )
    lines = [
        f"cd {quote(str(Path.cwd()))}",
        f"export LLM_QUANT_CACHE={quote(str(cache_folder().absolute()))}",
        *site.setup,
        "",
        f"python={quote(site.python)}",
        f"sweep={quote(str(manifest.path.absolute()))}",
        "case $SLURM_ARRAY_TASK_ID in",
        *cases,
        "esac",
        'arguments=(--config "$sweep/snapshots/$config" --out "$sweep/$name" "${settings[@]}")',
        f'export WANDB_RUN_GROUP={quote(manifest.group)} WANDB_NAME="$name"',
        "unset WANDB_RUN_ID",
    ]
    return "\n".join(lines)
