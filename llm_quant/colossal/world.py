"""Join the other ranks, and share seeds and values with them."""

import contextlib
import json
import logging
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import colossalai.legacy
import torch
import torch.distributed as dist
from colossalai.legacy.context import ParallelMode, random
from colossalai.legacy.core import global_context as gpc

from llm_quant.colossal.devices import choose_device, claim_gpu, thread_count
from llm_quant.colossal.placement import Placement, find_placement
from llm_quant.compat.sharding import time_out_subgroups
from llm_quant.errors import RunError
from llm_quant.precision.formats.stochastic import seed_of
from llm_quant.streams import shield_streams
from logging_hooks.ranks import gather, host_group, world_size
from logging_hooks.reading import Reading

DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    store: Any  # a dist.Store, whose type stubs lack half its methods

    def close(self) -> None:
        gather(None)  # rank 0 may host the store, and must outlast the others' use of it
        gpc.destroy()
        random.reset_seeds()


def launch(
    config: dict[str, Any] | None = None,
    *,
    placement: Placement | None = None,
    seed: int = 1024,
    timeout: float = DEFAULT_TIMEOUT,
) -> World:
    """ColossalAI's launch under any launcher or none: NCCL where there is a GPU, else gloo.

    `timeout` is how many seconds a rank waits for the others, at the start and in every collective.
    """
    shield_streams()
    placement = placement or find_placement()
    rank, size = placement.rank, placement.world_size
    if rank:  # all ranks have the same notices
        logging.getLogger("llm_quant").setLevel(logging.ERROR)
    store = _open_store(placement, timeout)
    machines = _roll_call(store, placement, timeout)
    local_rank = placement.local_rank
    if local_rank is None:
        local_rank = sum(other["host"] == machines[rank]["host"] for other in machines[:rank])
    device = choose_device(local_rank)
    if device.type == "cuda":
        claim_gpu(store, rank, device)
    torch.set_num_threads(thread_count(machines[rank]["cores"], machines.count(machines[rank])))

    backend = "nccl" if device.type == "cuda" else "gloo"
    time_out_subgroups(timedelta(seconds=timeout))
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
    )
    colossalai.legacy.launch(
        config or {}, rank, size, placement.host, placement.port, backend, device.index, seed, verbose=False
    )
    reseed(seed)
    return World(rank, size, device, store)


@contextlib.contextmanager
def meeting(placement: Placement, timeout: float = DEFAULT_TIMEOUT) -> Iterator[dist.Store]:
    """Run a block, before any `launch`, once every rank has reached it and before rank 0 goes on.

    Keep the store that it yields until after `launch`, or a rank could connect to a server that is closing.
    """
    store = dist.PrefixStore("before launch", _open_store(placement, timeout))
    _roll_call(store, placement, timeout)
    yield store
    store.set(f"met/{placement.rank}", "")
    if not placement.rank:
        store.wait([f"met/{rank}" for rank in range(placement.world_size)])


def _open_store(placement: Placement, timeout: float) -> dist.Store:
    if placement.world_size == 1:
        return dist.HashStore()
    # torchrun serves a store on that port itself, and keeps it when it restarts its workers.
    serve = placement.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address = f"{placement.host}:{placement.port}"
    limit = timedelta(seconds=timeout)
    try:  # as a second tenant, `launch` shares the server of a `meeting`
        store = dist.TCPStore(
            placement.host, placement.port, None, serve, limit, wait_for_workers=False, multi_tenant=True
        )
    except RuntimeError as error:
        if serve:
            raise RunError(f"Rank 0 cannot listen at {address}; choose another --port. {error}") from None
        raise RunError(f"Rank {placement.rank} waited {timeout:g} s for rank 0 at {address}.") from None
    return dist.PrefixStore(f"llm-quant/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)


def _roll_call(store: Any, placement: Placement, timeout: float) -> list[dict[str, Any]]:
    """Each rank's host and the cores it may use."""
    cores = sorted(os.sched_getaffinity(0))
    store.set(f"rank/{placement.rank}", json.dumps({"host": socket.gethostname(), "cores": cores}))
    keys = [f"rank/{rank}" for rank in range(placement.world_size)]
    deadline = time.monotonic() + timeout
    missing = list(range(placement.world_size))
    while missing and time.monotonic() < deadline:
        try:
            missing = [rank for rank in missing if not store.check([keys[rank]])]
        except RuntimeError:
            break  # rank 0 gave up first
        time.sleep(0.02 if missing else 0)
    if missing:
        raise RunError(
            f"Rank {placement.rank} waited up to {timeout:g} s at {placement.host}:{placement.port} for rank "
            f"{', '.join(map(str, missing))} of {placement.world_size}, which never joined."
        )
    return [json.loads(store.get(key)) for key in keys]


def reseed(seed: int, step: int = 0) -> None:
    """Start the random streams of a step. Step 0 is for building the model, alike on data-parallel ranks.

    Tensor-parallel ranks share the default stream, because they drop units of the same activations.
    """

    def stream(*modes: ParallelMode) -> int:
        ranks = [gpc.get_local_rank(mode) if gpc.is_initialized(mode) else 0 for mode in modes]
        return seed_of(repr((seed, step, ranks)))

    differing = (ParallelMode.PIPELINE, ParallelMode.DATA) if step else (ParallelMode.PIPELINE,)
    torch.manual_seed(stream(*differing))
    random.reset_seeds()
    random.add_seed(ParallelMode.DATA, stream(*differing))
    random.add_seed(ParallelMode.TENSOR, stream(*differing, ParallelMode.TENSOR))
    random.set_mode(ParallelMode.DATA)


def is_alone() -> bool:
    return world_size() == 1


def sum_over_ranks(values: torch.Tensor) -> Reading:
    """All-reduce `values` in place. A CPU tensor is summed on the host, without waiting for a GPU."""
    if not is_alone():
        dist.all_reduce(values, group=host_group() if values.is_cpu else None)
    return Reading(values)


def mean_over_ranks(count: int) -> float:
    """Return the ranks' mean of a count. It is taken on the host, without waiting for a GPU."""
    return sum_over_ranks(torch.tensor([count], device="cpu")).values()[0] / world_size()
