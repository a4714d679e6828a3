"""Which rank this process is and where the ranks meet, from flags, torchrun's variables or SLURM's."""

import os
import re
from dataclasses import dataclass
from typing import Any

from llm_quant.errors import InputError


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    world_size: int = 1
    host: str = "127.0.0.1"
    port: int = 29500
    local_rank: int | None = None


def find_placement(**flags: Any) -> Placement:
    """This process's placement. `flags` win over the environment; with neither, it runs alone."""
    found = {**_from_srun(), **_from_torchrun(), **{key: v for key, v in flags.items() if v is not None}}
    if found.get("world_size", 1) > 1 and "rank" not in found:
        raise InputError(f"The world size is {found['world_size']}, but no rank is given. Pass --rank.")
    placement = Placement(**found)
    if not 0 <= placement.rank < placement.world_size:
        raise InputError(
            f"--rank {placement.rank} does not fit --world_size {placement.world_size}: ranks count from 0."
        )
    if not 0 < placement.port < 65536:
        raise InputError(f"--port {placement.port}: a port is between 1 and 65535.")
    return placement


def _numbers(**variables: str) -> dict:
    found = {}
    for key, variable in variables.items():
        if text := os.environ.get(variable):
            if not text.strip().isdecimal():
                raise InputError(
                    f"The environment variable {variable} is {text!r}: it must be a whole number."
                )
            found[key] = int(text)
    return found


def _from_torchrun() -> dict:
    found = _numbers(rank="RANK", world_size="WORLD_SIZE", port="MASTER_PORT", local_rank="LOCAL_RANK")
    if host := os.environ.get("MASTER_ADDR"):
        found["host"] = host
    return found


def _from_srun() -> dict:
    # A batch script and an interactive shell have the job's task count too, but are one process.
    if "SLURM_STEP_NUM_TASKS" not in os.environ or "SLURM_PTY_PORT" in os.environ:
        return {}
    found = _numbers(rank="SLURM_PROCID", world_size="SLURM_STEP_NUM_TASKS", local_rank="SLURM_LOCALID")
    ids = _numbers(job="SLURM_JOB_ID", step="SLURM_STEP_ID")
    # Jobs and steps that share a node get different ports, all below the kernel's ephemeral range.
    found["port"] = 15000 + (ids.get("job", 0) + 997 * ids.get("step", 0)) % 14000
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        found["host"] = first_host(nodes)
    return found


def first_host(node_list: str) -> str:
    """The first host of a SLURM node list: `gpu03` for `gpu[03-05,9],cpu1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]
