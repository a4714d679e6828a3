"""Check every point as `train` would, before any of them runs."""

import contextlib
import dataclasses
import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llm_quant.colossal  # noqa: F401 - adapts ColossalAI before the imports below reach it
from llm_quant.config import load_config
from llm_quant.data import RULES, Corpus
from llm_quant.errors import InputError
from llm_quant.experiments.slurm.site import Resources, Site, resources_for
from llm_quant.experiments.sweep.grid import Candidate, as_override
from llm_quant.experiments.sweep.manifest import OWN_NAMES, Point, read_manifest
from llm_quant.experiments.sweep.snapshot import Snapshots
from llm_quant.runs.folder import RunFolder
from llm_quant.runs.resume import has_other_start, schedule_changes
from llm_quant.runs.schedule import Schedule
from llm_quant.runs.stages import STARTING_WEIGHTS
from llm_quant.runs.upgrade import upgraded_config
from llm_quant.training.check.identity import check_continues, identity
from llm_quant.training.check.run import Setup, check_run
from llm_quant.training.run import build_loaders, open_data
from logging_hooks.redaction import holds_secret, redact

logger = logging.getLogger(__name__)

_TO_RESTART = "To start the point again, delete its folder."


@dataclass(frozen=True)
class Plan:
    points: list[Point]
    snapshots: Snapshots
    resources: dict[str, Resources]  # by point; empty without a site
    outdated: dict[str, int]  # the points to train again from the start, and the length that each had


def make_plan(candidates: Sequence[Candidate], out: Path, site: Site | None) -> Plan:
    """Writes nothing but the token cache, and that only once every config has passed."""
    plan = Plan([], Snapshots(), {}, {})
    checked, rules = [], _stored_data_rules(out)
    for candidate in candidates:
        with _blaming(candidate):
            setup = _check(candidate, site, plan, out / candidate.name)
            defining = identity(setup)
            _check_folder(out / candidate.name, defining)
            snapshot = plan.snapshots.take(candidate.config, candidate.overrides)
        checked.append((candidate, setup, defining, snapshot))

    corpora: dict[tuple, Corpus] = {}
    names: dict[str, str] = {}
    for candidate, setup, defining, snapshot in checked:
        config = setup.config
        with _blaming(candidate):
            key = (config.data, config.val_data, config.data_rules, setup.tokenizer.fingerprint, config.split)
            if key not in corpora:
                corpora[key] = open_data(setup, config.data_rules or rules)
            defining["DATA"] = corpora[key].fingerprint
            schedule = Schedule.of(config, build_loaders(setup, corpora[key], 0)[0].steps_per_epoch)
            earlier = _check_folder(out / candidate.name, defining)
            if earlier and _is_outdated(earlier["schedule"], schedule):
                plan.outdated[candidate.name] = earlier["schedule"]["steps"]
        signature = _signature(setup, defining, schedule)
        if (twin := names.setdefault(signature, candidate.name)) != candidate.name:
            raise InputError(
                f"{twin} and {candidate.name} are the same run: model, precision, optimizer, schedule, "
                "seed, data and layout all resolve alike. Remove or exclude one."
            )
        overrides = _overrides(candidate, setup, plan.snapshots)
        if rules != RULES and config.data_rules is None:
            overrides.append(as_override("DATA_RULES", rules))
        ranks = setup.layout.world_size
        plan.points.append(
            Point(candidate.name, snapshot.config, overrides, ranks, schedule.steps, signature)
        )
    _pass_on_notices([(candidate, setup) for candidate, setup, *_ in checked], site)
    return plan


@contextlib.contextmanager
def _blaming(candidate: Candidate) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Point {candidate.name}: {error}") from None


def _check(candidate: Candidate, site: Site | None, plan: Plan, folder: Path) -> Setup:
    if candidate.name.lower() in OWN_NAMES:
        raise InputError("the sweep's folder uses that name itself. Rename the file or the value.")
    config = load_config(candidate.config, candidate.overrides)
    least = config.parallel.ranks_per_replica
    if site is None:
        return check_run(config, candidate.ranks or least, folder)
    resources = resources_for(site, candidate.slurm, candidate.ranks, least)
    plan.resources[candidate.name] = resources
    return check_run(config, resources.nodes * resources.tasks_per_node, folder)


def _stored_data_rules(out: Path) -> int:
    """Those of the points that have started, so that all points of a sweep see the same tokens."""
    manifest = read_manifest(out)
    for name in manifest.points if manifest else ():
        folder = RunFolder(out / name)
        with contextlib.suppress(InputError, KeyError, TypeError):  # reported when that point is checked
            if record := folder.read_config():
                return upgraded_config(folder, record)["data"]["rules"]
    return RULES


def _check_folder(path: Path, defining: dict[str, Any]) -> dict[str, Any] | None:
    """The config.json of the point's folder, if it holds steps."""
    try:
        earlier = check_continues(RunFolder(path), defining)
    except InputError as error:
        raise InputError(f"{error} {_TO_RESTART}") from None
    if earlier and has_other_start(earlier, defining):
        raise InputError(
            f"the weights behind INIT_FROM have changed since {path} started from them, so the points would "
            f"not compare. Restore them, or choose another --out. {_TO_RESTART}"
        )
    return earlier


def _is_outdated(stored: dict[str, Any], schedule: Schedule) -> bool:
    """Whether going on from a point's steps would not give the run that a new seed gets."""
    before = Schedule(**stored)
    if schedule.steps > before.steps:
        return not before.agrees_with(schedule, range(1, before.steps + 1))
    if changed := schedule_changes(stored, dataclasses.asdict(schedule)):
        raise InputError(
            f"it was trained under another schedule ({', '.join(changed)}), so the points would not compare. "
            f"Restore that, or choose another --out. {_TO_RESTART}"
        )
    return False


def _signature(setup: Setup, defining: dict[str, Any], schedule: Schedule) -> str:
    """A folder may go on with another schedule, layout or compiler, but as points those are other runs."""
    config, spec = setup.config, setup.spec
    is_exact = all(dtype.itemsize == 4 for dtype in spec.dtypes)
    run = {
        **{key: value for key, value in defining.items() if key != STARTING_WEIGHTS},
        "WEIGHT_UPDATE": None if is_exact else config.weight_update,
        "schedule": dataclasses.asdict(schedule),
        "layout": setup.layout.to_json(),
        "speed": [config.compile, spec.checkpoint, spec.activation_offload],
        **{key: True for key in ("tf32", "deterministic") if getattr(config, key)},  # older points lack them
        "fp16": config.loss_scale,
    }
    if config.hooks:  # they may change the training
        run.update(redact({"hooks": [[hook, getattr(hook, "__dict__", None)] for hook in config.hooks]}))
    return hashlib.sha256(json.dumps(run, sort_keys=True).encode()).hexdigest()[:16]


def _overrides(candidate: Candidate, setup: Setup, snapshots: Snapshots) -> list[str]:
    config, overrides = setup.config, list(candidate.overrides)
    if config.data is not None and "DATA" not in config.values:  # from $DATA, which a job may not have
        overrides.append(as_override("DATA", config.data))
    if not holds_secret(overrides, config.values):
        return overrides
    return [
        f"${snapshots.variable(each)}" if holds_secret([each], config.values) else each for each in overrides
    ]


def _pass_on_notices(checked: list[tuple[Candidate, Setup]], site: Site | None) -> None:
    """Each once, since the points' own logs are seldom read."""
    names = defaultdict(list)
    for candidate, setup in checked:
        unused = ["slurm.* is not used without --slurm."] * (site is None and bool(candidate.slurm))
        for notice in (*setup.notices, *unused):
            names[notice].append(candidate.name)
    for notice, (first, *others) in names.items():
        logger.warning(f"{first}{f' and {len(others):,} more' * bool(others)}: {notice}")
