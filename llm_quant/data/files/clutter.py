"""What lies in a corpus's folder and is not more of the corpus: notes, scripts, outputs and copies."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from llm_quant.data.cache import cache_folder, text_digest
from llm_quant.data.files.splits import says_train
from llm_quant.data.kinds import TABLE_SUFFIXES, is_code, is_records, unpacked
from llm_quant.errors import InputError

# More code than this is a part of the corpus, and not the scripts that made it.
MAX_SCRIPTS, MAX_SCRIPT_BYTES = 20, 1 << 18

_NOTE = re.compile(
    r"""(
        (?i:readme|licen[cs]e|copying|changelog|datasheet|data(set)?_?card|(md5|sha\d+|check)sums?)
        | (README|LICEN[CS]E|COPYING|NOTICE|CITATION|AUTHORS|CONTRIBUTING|MANIFEST|VERSION)([-_.][\w.-]+?)??
    )(?i:\.(md|txt|rst|html|pdf|cff|bib))?""",
    re.VERBOSE,
)
_METADATA = re.compile(
    r"""(meta|metadata|manifest|stats|statistics|info|index|schema|croissant|config|dataset[-_](infos?|metadata)
        |tokenizer|tokenizer_config|special_tokens_map|vocab)\.json
    | (vocab|merges|requirements)\.txt | meta\.pkl | Thumbs\.db | desktop\.ini | _SUCCESS
    | .*\.(md5|sha1|sha256|crc|lock|pyc|tmp|bak|orig|part|incomplete|aria2) | .*~
    | events\.out\.tfevents\..*""",
    re.VERBOSE,
)
_LOG = re.compile(r".*\.log|nohup\.out|slurm-.*\.(out|err)|wget-log.*")
_WANDB_NAME = re.compile(r"(offline-)?run-|debug.*log")
# What runs, sweeps and the cache write. It matters where their folder is the corpus's own.
_OUR_NAMES = re.compile(
    r"""(config|summary|sweep|profile)\.json | metrics\.jsonl(\..*)? | trace-rank.*\.json
    | checkpoints | tokenizer | tensorboard | logs | snapshots | slurm | [0-9a-f]{32}\.(bin|idx)""",
    re.VERBOSE,
)
_OUR_MARKS = {  # text near the start of a file that shows its folder to be our output
    ".lock": b"process ",  # all that a run has written as it starts
    "config.json": b'"run_folder_format"',
    "sweep.json": b'"sweep_format"',
    "profile.json": b'"profile_format"',
}


def without_clutter(files: list[Path], root: Path, by_name: bool) -> tuple[list[Path], list[Path]]:
    """Divide the files under `root` into those of the corpus, and the files and folders left out.

    If a glob chose them `by_name`, as */README.md does, and all are notes, then the notes are the corpus.
    """
    outputs = outputs_among(files, root)
    written = [file for file in files if file not in outputs]
    rest = [file for file in written if not _is_about_the_corpus(file)] or (written if by_name else [])
    rest = [file for file in rest if not _LOG.fullmatch(file.name)] or rest
    code, text = [file for file in rest if is_code(file)], [file for file in rest if not is_code(file)]
    kept = text if code and text and _are_scripts(code, text) else rest
    return kept, sorted({outputs.get(file, file) for file in set(files) - set(kept)})


def outputs_among(files: list[Path], root: Path) -> dict[Path, Path]:
    """Map each file that a program wrote, such as a run's, to the outermost folder of that output."""
    root_is_ours = _is_output(root)

    @cache
    def output_at(folder: Path) -> Path | None:
        if folder in (root, folder.parent):
            return None
        is_ours = root_is_ours and folder.parent == root and _OUR_NAMES.fullmatch(folder.name)
        return output_at(folder.parent) or (folder if is_ours or _is_output(folder) else None)

    outputs = {file: folder for file in files if (folder := output_at(file.parent))}
    if root_is_ours:
        outputs |= {file: file for file in files if file.parent == root and _OUR_NAMES.fullmatch(file.name)}
    return outputs


def without_copies(files: list[Path]) -> list[Path]:
    """Keep only one of c.jsonl, c.jsonl.gz and the links to them."""
    targets: dict[str, Path] = {}
    for file in files:
        targets.setdefault(os.path.realpath(file), file)
    twins: dict[Path, list[Path]] = defaultdict(list)
    for file in targets.values():
        twins[file if unpacked(file).suffix in TABLE_SUFFIXES else unpacked(file)].append(file)
    for first, *others in twins.values():
        for other in others:
            if text_digest(first) != text_digest(other):
                raise InputError(
                    f"{first} and {other} are named as copies, but hold different text. "
                    "Remove the one that is out of date, or rename one to read both."
                )
    return [first for first, *_ in twins.values()]


def _is_about_the_corpus(file: Path) -> bool:
    return bool(_METADATA.fullmatch(file.name) or (_NOTE.fullmatch(file.name) and not is_records(file)))


def _are_scripts(code: list[Path], text: list[Path]) -> bool:
    """Tell whether the code only serves the text. Otherwise the folder is a source tree, or a mix."""
    code_bytes = _bytes(code)
    if len(code) > MAX_SCRIPTS or code_bytes > MAX_SCRIPT_BYTES:
        return _bytes(filter(says_train, text)) > code_bytes  # a dataset's repository
    return _bytes(text) >= code_bytes or len(text) >= len(code) or any(map(is_records, text))


def _bytes(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _is_output(folder: Path) -> bool:
    """Tell whether this is a run, sweep, profile, saved model, W&B folder, cache or Python environment."""
    with suppress(OSError):  # a run may remove a checkpoint just now
        names = {each.name for each in folder.iterdir()}
        has_weights = any(name.endswith((".safetensors", "pytorch_model.bin")) for name in names)
        return (
            any(name in names and mark in _start(folder / name) for name, mark in _OUR_MARKS.items())
            or (has_weights and bool(names & {"config.json", "checkpoint.json"}))
            or (folder.name == "wandb" and any(map(_WANDB_NAME.match, names)))
            or bool(names & {"coord_check.json", "CACHEDIR.TAG", "pyvenv.cfg"})
            or folder.name in ("__pycache__", "__MACOSX")
            or folder.resolve() == cache_folder().resolve()
        )
    return False


def _start(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(200)
