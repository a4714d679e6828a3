"""How a run is filed in W&B: its group, its tags, and where it ran."""

import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from logging_hooks import ranks
from logging_hooks.redaction import scrub

logger = ranks.get_logger(__name__)
_LONGEST_TAG = 64  # W&B refuses longer ones


def launch_time(memo: Path | None) -> str:
    """Return the default group. It is kept in `memo`, so that a resumed run stays in its group."""
    if memo is not None and memo.exists() and (remembered := memo.read_text()):
        return remembered
    group = os.environ.get("EXPERIMENT_START_TIME") or time.strftime("%b-%d__%H:%M")
    if memo is not None:
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(group)
    return group


def run_tags(group: str, config: Mapping[str, Any], extra: Iterable[str]) -> list[str]:
    tags = [group]
    if job := os.environ.get("SLURM_JOB_ID"):
        tags.append(f"SLURM={job}")
    tags.append(f"WORLD_SIZE={ranks.world_size()}")
    if config.get("NUM_EPOCHS") is not None:
        tags.append(f"NUM_EPOCHS={config['NUM_EPOCHS']}")
    if config.get("BATCH_SIZE") is not None:
        tags.append(f"BATCH_SIZE{config['BATCH_SIZE']}")  # no "=": existing dashboards filter on this form
    for label, kind in (("TP", "tensor"), ("PP", "pipeline")):
        if (size := _parallel_size(config, kind)) > 1:
            tags.append(f"{label}={size}")
    tags += filter(None, (scrub(tag.strip()) for tag in extra))
    for tag in tags:
        if len(tag) > _LONGEST_TAG:
            logger.warning(f"W&B: the tag {tag!r} is cut to {_LONGEST_TAG} characters.")
    return list(dict.fromkeys(tag[:_LONGEST_TAG] for tag in tags))


def _parallel_size(config: Mapping[str, Any], kind: str) -> int:
    """Return the tensor or pipeline size. ColossalAI takes both `pipeline=2` and `pipeline=dict(size=2)`."""
    size: Any = config
    for key in ("parallel", kind, "size"):
        if isinstance(size, Mapping):
            size = size.get(key)
    return size if isinstance(size, int) else 1


def job_facts() -> dict[str, Any]:
    """Return the config entries that come from the environment. A rank counts as a GPU, on a CPU too."""
    return {
        "conda_env_name": os.environ.get("CONDA_DEFAULT_ENV"),
        "data_dir": os.environ.get("DATA"),
        "num_gpus_per_node": _ranks_per_node(),
        "total_gpus": ranks.world_size(),
    }


def _ranks_per_node() -> int:
    if (local := os.environ.get("LOCAL_WORLD_SIZE", "")).isdecimal():
        return int(local)
    nodes = os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_JOB_NUM_NODES", "")
    return -(-ranks.world_size() // max(1, int(nodes))) if nodes.isdecimal() else ranks.world_size()
