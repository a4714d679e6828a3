"""What became of a run. Every command asks here, so that no two can disagree.

    not started, queued, running
    finished    it has done all its steps
    stopped     it ended early on request, and can go on
    killed      it ended with no time to write a summary
    failed      it ended with an error
    diverged    its loss stopped being finite
    imported    it is another tool's log, which does not show how it ended
    damaged     its files cannot be read

The folder tells most of this. For a point of a sweep, its log adds what happened before training began.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from llm_quant.errors import STOPPED, Diverged, InputError, NewerFormat
from llm_quant.runs.folder import RunFolder, is_locked, number
from llm_quant.runs.log import NO_MESSAGE, Attempt, last_attempt
from llm_quant.runs.metadata import Metadata

_IN_SUMMARY = ("finished", "stopped", "failed", "diverged", "imported")


@dataclass(frozen=True)
class State:
    name: str
    step: int = 0  # the last that it reached
    cause: str | None = None
    metadata: Metadata | None = None  # these two are not yet upgraded
    summary: dict[str, Any] = field(default_factory=dict)


def read_state(folder: RunFolder, wanted_steps: int = 0) -> State:
    """Read a run's state, however damaged. A finished run short of `wanted_steps` is "not started"."""
    try:
        log = folder.find_log()
        # First, so that a run that ends meanwhile is not taken for killed.
        is_running = folder.is_running() or (log is not None and is_locked(log))
        state = _from_files(folder)
    except OSError as error:
        return State("damaged", cause=f"cannot be read: {error.strerror}")
    if state.name == "finished":
        if state.step >= wanted_steps:
            return state
        state = replace(state, name="not started")
    if is_running:
        return replace(state, name="running", cause=None)
    attempt = last_attempt(log) if log else None
    return _after_attempt(state, attempt) if attempt else state


def has_all_steps(metadata: Metadata, summary: dict[str, Any]) -> bool:
    """Return whether the run finished at its planned length, which a later start may have raised."""
    done, planned = number(summary.get("steps")), number(metadata["schedule"].get("steps"))
    return summary.get("status") == "finished" and (done or 0) >= (planned or 0)


def _from_files(folder: RunFolder) -> State:
    summary = folder.read_summary() or {}
    step = int(number(summary.get("steps")) or folder.last_record().get("step", 0))
    try:
        metadata = folder.read_metadata()
    except InputError as error:
        cause = "written by a newer llm-quant" if type(error) is NewerFormat else "config.json cannot be read"
        return State("damaged", step, cause)
    if metadata is None:
        return State("damaged", step, "no config.json") if folder.holds_run() else State("not started")
    if "imported" not in metadata and type(metadata["identity"].get("SEED")) is not int:
        return State("damaged", step, "config.json lacks the run's identity or seed")
    if summary.get("status") not in _IN_SUMMARY:
        if folder.summary_file.exists():
            return State("damaged", step, "summary.json cannot be read", metadata)
        return State("killed", step, NO_MESSAGE, metadata)

    name, loss = summary["status"], summary.get("val_loss")
    if name == "finished":
        if not has_all_steps(metadata, summary):
            name = "stopped"
        elif str(loss).lower() in ("nan", "inf", "infinity"):
            name = "diverged"
        elif loss is not None and number(loss) is None:
            return State("damaged", step, "val_loss in summary.json is not a number", metadata)
    return State(name, step, None, metadata, summary)


def _after_attempt(state: State, attempt: Attempt) -> State:
    """Add what the log shows. A start that ends before its first step leaves no trace in the folder."""
    if state.name == "diverged":
        return replace(state, cause=attempt.cause if attempt.code == Diverged.exit_code else None)
    if not attempt.has_started:
        return replace(state, name="queued", cause="as last seen")
    if state.name == "damaged" or attempt.code in (0, Diverged.exit_code):
        return state  # the folder has changed since
    if attempt.code == STOPPED or (attempt.code is None and state.name == "stopped"):
        return replace(state, name="stopped", cause=None)
    was_killed = state.name != "failed" and (attempt.code is None or attempt.code > 128)
    return replace(state, name="killed" if was_killed else "failed", cause=attempt.cause)
