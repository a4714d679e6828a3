"""Run points on this machine, `jobs` at a time, until they are done or a signal asks to stop."""

import contextlib
import fcntl
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from llm_quant.errors import STOPPED, InputError, counted
from llm_quant.experiments.plan.target import count_gpus
from llm_quant.experiments.sweep.manifest import Manifest, Point
from llm_quant.launcher.node import ENDED_ON_REQUEST, POLL_SECONDS, Node
from llm_quant.launcher.ports import reserved_port
from llm_quant.launcher.supervisor import Order
from llm_quant.runs.log import ENDED, STARTED, mark
from llm_quant.signals import SignalRelay


class Launch:
    """One point's processes. Their output, and the marks of their start and end, go to its log."""

    def __init__(self, manifest: Manifest, point: Point, environment: dict[str, str], node: Node) -> None:
        self.node, self._is_stopping = node, False
        self._log = log = manifest.log(point.name)
        config, out = manifest.snapshots.absolute() / point.config, manifest.path.absolute() / point.name
        command = ["-m", "llm_quant", "train", f"--config={config}", f"--out={out}"]
        command += [f"--set={each}" for each in point.overrides]
        mark(log, f"{STARTED} {time.strftime('%F %T')} on {socket.gethostname()}")
        with contextlib.ExitStack() as held:
            lock = held.enter_context(log.open("ab"))
            with contextlib.suppress(OSError):  # some file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            torchrun = None
            if point.ranks > 1:
                port = held.enter_context(reserved_port())
                torchrun = [f"--nproc_per_node={point.ranks}", f"--master_port={port}"]
            node.start(Order(command, environment, torchrun=torchrun, log=log))
            self._held = held.pop_all()

    def poll(self) -> int | None:
        """The point's exit code, once all its processes have ended."""
        if (code := self.node.poll()) is None:
            return None
        if self._is_stopping and code in ENDED_ON_REQUEST:
            code = STOPPED
        with self._held:
            mark(self._log, f"{ENDED} {code}")
        return code

    def stop(self, number: int = signal.SIGTERM) -> None:
        self._is_stopping = True
        self.node.send(number)


def find_gpus(points: Sequence[Point]) -> list[str]:
    """This machine's GPUs, as CUDA_VISIBLE_DEVICES names them. Each rank needs its own."""
    count = count_gpus()
    for point in points:
        if 0 < count < point.ranks:
            raise InputError(
                f"Run {point.name} has {point.ranks} ranks, and this machine has {counted(count, 'GPU')}. "
                "Use --slurm, or hide the GPUs with CUDA_VISIBLE_DEVICES= to run on the CPU."
            )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


def run_locally(
    manifest: Manifest,
    points: Sequence[Point],
    secrets: Mapping[str, str],
    jobs: int,
    gpus: Sequence[str],
    watch: Callable[[list[str]], None],
    idle: list[Node],
) -> bool:
    """Run the points, and return whether a signal stopped the sweep. `watch` is told which are running.

    The caller closes the `idle` warm nodes, which serve its next call too.
    """
    waiting = deque(points)
    running: dict[str, tuple[Launch, list[str]]] = {}
    with SignalRelay() as signals:
        try:
            while running or (waiting and not signals.was_signalled):
                for number in signals.take():
                    for launch, _ in running.values():
                        launch.stop(signal.SIGKILL if number == signal.SIGKILL else signal.SIGTERM)
                while waiting and not signals.was_signalled and len(running) < jobs:
                    busy = {gpu for _, own in running.values() for gpu in own}
                    # The first free ones: points that run in turn get the same GPUs, so speeds compare.
                    own = [gpu for gpu in gpus if gpu not in busy][: waiting[0].ranks]
                    if gpus and len(own) < waiting[0].ranks:
                        break
                    point = waiting.popleft()
                    environment = {**_environment(manifest, point, jobs, own), **secrets}
                    is_warm = point.ranks == 1 and not gpus  # CUDA does not survive a fork
                    node = idle.pop() if is_warm and idle else Node(is_warm)
                    running[point.name] = (Launch(manifest, point, environment, node), own)
                watch(list(running))
                time.sleep(POLL_SECONDS)
                for name, (launch, _) in list(running.items()):
                    if launch.poll() is not None:
                        del running[name]
                        if launch.node.is_warm:
                            idle.append(launch.node)
            watch([])
        finally:  # after an error of the sweep's own, the same command must find no folder in use
            for launch, _ in running.values():
                launch.stop()
            for launch, _ in running.values():
                with contextlib.suppress(OSError):  # its log may be on the full disk that was the error
                    while launch.poll() is None:
                        time.sleep(POLL_SECONDS)
                launch.node.close()
    return signals.was_signalled


def _environment(manifest: Manifest, point: Point, jobs: int, gpus: list[str]) -> dict[str, str]:
    environment = {**os.environ, "WANDB_RUN_GROUP": manifest.group, "WANDB_NAME": point.name}
    environment.pop("WANDB_RUN_ID", None)
    environment["PYTHONUNBUFFERED"] = "1"
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    if jobs > 1:
        share = len(os.sched_getaffinity(0)) // (jobs * point.ranks)
        environment.setdefault("OMP_NUM_THREADS", str(max(1, share)))
    return environment
