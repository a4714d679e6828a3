"""One start of `quantize`, on one rank. All ranks distil, and wait while rank 0 does the rest."""

import logging
import time
from collections.abc import Callable
from typing import Any

from llm_quant.colossal.placement import Placement
from llm_quant.colossal.world import meeting
from llm_quant.compat.allocator import restart_peak_memory
from llm_quant.errors import Diverged
from llm_quant.experiments.quantize import report
from llm_quant.experiments.quantize.stages import Progress, Stages, distilling_config
from llm_quant.experiments.quantize.task import CALIBRATED, TRAINED, Task
from llm_quant.run_setup.check.run import check_run
from llm_quant.run_setup.run import Report, Run
from llm_quant.runs.folder import RunFolder
from llm_quant.runs.state import read_state
from llm_quant.signals import Stopped, StopSignals

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_TO_FIT = "Add --set model.checkpoint=True, or spread it over ranks. --tokens 0 needs no training."


class Job:
    """Its methods raise `Stopped` at a signal, once all that can be kept is saved."""

    def __init__(self, task: Task, placement: Placement, signals: StopSignals, shown: Report) -> None:
        self._task, self._placement, self._signals, self._shown = task, placement, signals, shown
        self._workspace = RunFolder(task.workspace)

    def lead(self, progress: Progress) -> report.Report:
        task = self._task
        with self._workspace.locked():
            self._meet()
            with self._signals.interrupting():
                stages = Stages(task, progress)
                stages.calibrate()
            is_trained = self._distil()
            with self._signals.interrupting():
                stages.state.once(TRAINED, lambda: task.training)
                if is_trained:
                    stages.take_run()
                found = report.make_report(task, stages.state, stages.assignment())
                stages.serve(found["served"])
                report.write(task, found)
                stages.state.once("sent to W&B", lambda: report.send_to_wandb(task, found))
        return found

    def follow(self) -> None:
        """Wait to the end too, since a launcher ends a job soon after its first rank has left."""
        self._meet()
        if self._wait_for(lambda: self._task.read_state().get(CALIBRATED)):
            self._distil()
            self._wait_for(lambda: "sent to W&B" in self._task.read_state())

    def _meet(self) -> None:
        """Look at rank 0's lock while it is sure to be held. Some file systems show it to no other host."""
        with meeting(self._placement) as self._store:
            self._sees_lock = self._workspace.is_claimed() and self._workspace.is_running()

    def _wait_for(self, is_done: Callable[[], Any]) -> bool:
        """Return False if rank 0 has left before it got there. Its exit code is then the job's."""
        with self._signals.interrupting():
            while True:
                has_left = self._sees_lock and not self._workspace.is_running()
                if is_done():
                    return True
                if has_left:
                    return False
                time.sleep(_POLL_SECONDS)

    def _distil(self) -> bool:
        """Train what is left to train. Return whether there is a finished run."""
        task, folder = self._task, RunFolder(self._task.out)
        if not task.tokens:
            return False
        if TRAINED in task.read_state():
            return read_state(folder).name == "finished"
        if read_state(folder).name == "diverged":
            return False
        restart_peak_memory()
        setup = check_run(distilling_config(task), self._placement.world_size, task.out)
        run = Run(setup, self._placement, task.out, self._shown)
        try:
            summary = run.train(self._signals, advise=lambda: _TO_FIT)
        except Diverged as error:
            logger.warning(str(error))
            return False
        if summary["status"] == "stopped":
            raise Stopped
        return read_state(folder).name == "finished"
