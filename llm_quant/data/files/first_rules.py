"""The files of each split under `DATA_RULES = 1`. Stored runs resume by this, so it must never change."""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path

from llm_quant.data.files.clutter import outputs_among
from llm_quant.data.files.find import expand, find, matches, one_kind
from llm_quant.data.files.splits import Splits, saved_splits, training_split
from llm_quant.data.kinds import TABLE_SUFFIXES, name_some
from llm_quant.errors import InputError, reading

logger = logging.getLogger(__name__)

_FOLDER_CLUTTER = ("README.md", "Thumbs.db", "desktop.ini")
_VALIDATION_NAMES = ("validation", "valid", "val", "dev", "eval", "test")
_SPLIT_NAME = re.compile(rf"(?<![a-z])(train(?=ing|[^a-z])|(?:{'|'.join(_VALIDATION_NAMES)})(?![a-z]))")


def find_by_first_rules(data: str) -> tuple[Splits, str | None]:
    """Return the splits, and the name of the one that validates. Only tables have several splits."""
    with reading(f"DATA {data}"):
        splits = saved_splits(expand(data)) or _by_split(_files(data), data)
    with suppress(InputError):
        today = find(data)
        proper = set(today.get("train", []) if len(today) > 1 else today[training_split(today, data)])
        if extra := [file for file in splits.get("train", []) if file not in proper]:
            logger.warning(
                f"Warning: under DATA_RULES = 1, held-out files, copies or files that are no corpus are read "
                f"as training text: {name_some(extra)}. A new run leaves them out."
            )
    return splits, next((name for name in _VALIDATION_NAMES if name in splits and len(splits) > 1), None)


def _files(data: str) -> list[Path]:
    path = expand(data)
    files, root = matches(path)
    if root is None:
        return files
    # A run's own files were never readable as a corpus, so a run that wrote them here began without them.
    outputs = outputs_among(files, root)
    if any(file.name in ("config.json", "metrics.jsonl", "sweep.json") for file in outputs):
        files = [file for file in files if file not in outputs]
    return [file for file in files if root != path or file.name not in _FOLDER_CLUTTER]


def _by_split(files: list[Path], data: str) -> Splits:
    tables = one_kind(files, data)
    if not any(file.suffix in TABLE_SUFFIXES for file in tables):
        return {"train": files}
    root = os.path.commonpath(tables)
    splits: Splits = {}
    for table in tables:
        names = _SPLIT_NAME.findall(os.path.relpath(table, root).lower())
        splits.setdefault(names[-1] if names else "train", []).append(table)
    return splits if "train" in splits else {"train": tables}
