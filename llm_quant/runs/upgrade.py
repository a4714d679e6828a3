"""Run folders of formats 1 and 2, read as the current format. Only `migrate` writes."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from llm_quant.runs.folder import RunFolder, write_json, write_text
from llm_quant.runs.metadata import Data, Metadata, Part, Segment, Validation
from llm_quant.runs.schedule import Schedule
from llm_quant.runs.segments import UNKNOWN
from logging_hooks.jsonl import format_row, iter_metrics
from logging_hooks.rates import RateSummary
from logging_hooks.record import Record
from logging_hooks.redaction import redact

_EVAL_BATCHES = 20  # the default of that time
_REDEFINED = ("fp8_rowwise", "mxfp8", "mxfp4", "nvfp4")  # since then


def _is_format_1(metadata: Metadata) -> bool:
    return metadata["run_folder_format"] == 1 and "imported" not in metadata


def has_own_val_loss(metadata: Metadata) -> bool:
    """Return whether the run gave the user's `loss` as its `val_loss`, as formats 1 and 2 did."""
    loss = metadata["identity"].get("loss")
    is_default = loss in (None, "GPTLMLoss", {"type": "GPTLMLoss"})
    return metadata["run_folder_format"] < 3 and not is_default


def stored_data_rules(folder: RunFolder) -> int | None:
    """Return the DATA_RULES of a folder's run, or None if it cannot tell. Format 1 did not name them."""
    with contextlib.suppress(ValueError, TypeError):  # whoever goes on with that run reports the damage
        if (metadata := folder.read_metadata()) and metadata["data"]:
            return int(metadata["data"].get("rules", 1))
    return None


def upgraded_records(folder: RunFolder, metadata: Metadata) -> Iterator[Record]:
    records = iter_metrics(folder.metrics_file)
    return map(_with_own_val_loss, records) if has_own_val_loss(metadata) else records


def _with_own_val_loss(values: dict[str, Any]) -> dict[str, Any]:
    return {re.sub("^val_loss", "own_val_loss", key): value for key, value in values.items()}


def migrate(folder: RunFolder, metadata: Metadata) -> None:
    """Rewrite what the current format would misread, before config.json says that the folder has it."""
    if not has_own_val_loss(metadata):
        return
    write_text(folder.metrics_file, "".join(map(format_row, upgraded_records(folder, metadata))))
    if summary := folder.read_summary():
        write_json(folder.summary_file, _with_own_val_loss(upgraded_summary(folder, metadata, summary)))


def upgraded_metadata(folder: RunFolder, metadata: Metadata) -> Metadata:
    """Add what format 1 left unsaid. What a damaged file does not tell stays absent."""
    if not _is_format_1(metadata):
        return metadata
    metadata = {**metadata, "config_file": None, "finished_at": [], "earlier_stages": []}
    damaged = contextlib.suppress(OSError, KeyError, TypeError, AttributeError, ArithmeticError)
    # These may hold what was not known for a secret then.
    metadata["identity"], metadata["settings"] = redact(metadata["identity"]), redact(metadata["settings"])
    if metadata["data"]:
        metadata["data"] = cast(Data, redact(metadata["data"]) | {"rules": 1})
    with damaged:
        metadata["validation"] = _validation(metadata)
    with damaged:
        metadata["precision"] = [_with_version(part) for part in metadata["precision"]]
    with damaged:
        metadata["earlier_stages"] = _segments(folder.metrics_file, Schedule(**metadata["schedule"]))
    return metadata


def upgraded_summary(folder: RunFolder, metadata: Metadata, summary: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a summary. A `val_loss` that is no cross-entropy gets no step, so the run validates again."""
    if _is_format_1(metadata):  # it gave the rates as medians, and no step for its validation loss
        rates, summary = RateSummary(), dict(summary)
        with contextlib.suppress(OSError):
            for record in iter_metrics(folder.metrics_file):
                rates.add(record)
                if "val_loss" in record:
                    summary["val_step"] = record["step"]
        summary.update(rates.result())
    return {**summary, "val_step": None} if has_own_val_loss(metadata) and "val_loss" in summary else summary


def _with_version(part: Part) -> Part:
    is_redefined = (part["recipe"] or "").partition("(")[0] in _REDEFINED
    return {**part, "recipe": f"{part['recipe']} v1"} if is_redefined else part


def _validation(metadata: Metadata) -> Validation:
    tokens = metadata["data"]["validation_tokens"]
    length = min(metadata["seq_length"], tokens)
    most = (metadata["settings"].get("EVAL_BATCHES") or _EVAL_BATCHES) * metadata["global_batch"]
    return {"windows": min(tokens // length, most) if tokens >= 2 else 0, "length": length}


def _segments(metrics: Path, schedule: Schedule) -> list[Segment]:
    """Infer an earlier schedule from rates that the last does not give. Format 1 kept only the last."""
    peaks, resumed = {}, []
    for record in iter_metrics(metrics):
        step = record["step"]
        if "resumed_from" in record:
            resumed.append(step - 1)
        if "lr" in record and step <= schedule.steps and (factor := schedule.factor(step)):
            peaks[step] = record["lr"] / factor
    if not peaks:
        return []
    # Where no step followed the change of schedule, there is no resumed record to end the segment.
    reference = peaks[max(peaks)] if resumed else peaks[min(peaks)]
    odd = [step for step, peak in peaks.items() if not math.isclose(peak, reference, rel_tol=1e-6)]
    if not odd:
        return []
    last = min((step for step in resumed if step >= odd[-1]), default=max(peaks))
    return [{"last_step": last, "schedule": UNKNOWN}]
