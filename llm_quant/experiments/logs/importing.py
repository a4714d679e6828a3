"""Write a log's steps as a run folder."""

import logging
import math
from collections.abc import Iterable
from pathlib import Path

from llm_quant import __version__
from llm_quant.errors import InputError, counted
from llm_quant.experiments.logs.definitions import definition, scope
from llm_quant.experiments.logs.steps import Steps, collect_steps
from llm_quant.runs.folder import RunFolder, write_json
from logging_hooks.jsonl import format_row
from logging_hooks.parsing.records import Entry
from logging_hooks.redaction import scrub

logger = logging.getLogger(__name__)

FORMAT = 1


def import_log(entries: Iterable[Entry], log: Path | None, out: Path, interval: int | None) -> RunFolder:
    """`log` is where the entries come from, or None for a pipe. Only the same file replaces an import."""
    folder, source = RunFolder(out), scrub(str(log.resolve())) if log else None
    _check_free(folder, source)
    steps = collect_steps(entries, interval or 1)
    if steps is None or not steps.main.rows:
        raise InputError(f"{log or 'The input'} has no training steps in a format that docs/logs.md lists.")
    _report_numbering(steps, interval)

    rows = steps.main.rows
    definitions = {name: text for name, tool in steps.tools.items() if (text := definition(tool, name))}
    if steps.main.counted and interval is None:
        definitions["step"] = "a count of the log's records, as it was imported without --log-interval"
    rates = [name for name in ("samples_per_sec", "tokens_per_sec") if name in steps.tools]
    imported = {
        "format": FORMAT,
        "log": source,
        "tool": steps.main.tool,
        "steps": f"counted, {interval or 1} a record" if steps.main.counted else "as logged",
        "scope": {name: scope(steps.tools[name], name) for name in rates},
        "definitions": definitions,
    }
    status = "imported" if math.isfinite(steps.summary.get("loss", 0)) else "diverged"
    with folder.locked():
        try:
            folder.summary_file.unlink(missing_ok=True)
            folder.write_metadata({"imported": imported, "versions": {"llm-quant": __version__}})
            with folder.metrics_file.open("w", encoding="utf-8") as file:
                file.writelines(format_row({"step": step, **row}) for step, row in sorted(rows.items()))
            write_json(folder.summary_file, {"status": status, **steps.summary, "imported": imported})
        except OSError as error:
            raise InputError(f"{out} cannot be written: {error.strerror}. Choose another --out.") from None
    logger.warning(f"Wrote {out}: {len(rows):,} records from {steps.main.tool}, to step {max(rows):,}.")
    return folder


def _check_free(folder: RunFolder, source: str | None) -> None:
    earlier = (folder.read_metadata() or {}).get("imported")
    if source and isinstance(earlier, dict) and earlier.get("log") == source:
        return
    if any(path.name != ".lock" for path in folder.path.glob("*")):
        what = "another log's import" if earlier else "other files"
        raise InputError(f"{folder.path} holds {what}. Choose a new or empty folder for --out.")


def _report_numbering(steps: Steps, interval: int | None) -> None:
    main = steps.main
    if main.counted and interval is None:
        logger.warning(
            "This log names no steps, so its records are numbered 1, 2, 3 and on. "
            "If it has one every N steps, pass --log-interval N."
        )
    elif interval is not None and not main.counted:
        logger.warning("--log-interval is not used: this log names its steps.")
    if main.replaced:
        logger.warning(
            f"The log repeats {counted(main.replaced, 'step')} with another loss, as after a restart. "
            "The last loss is kept."
        )
