"""Which files `DATA` names: a file, a folder, a glob, an indexed corpus, or the built-in corpus."""

import glob
import logging
import os
import re
import sysconfig
import zlib
from collections.abc import Collection
from pathlib import Path

from llm_quant.data.files.clutter import without_clutter, without_copies
from llm_quant.data.files.splits import Splits, by_usual_names, named_splits, saved_splits
from llm_quant.data.kinds import INDEXED_SUFFIXES, TABLE_SUFFIXES, is_token_file, name_some, unpacked
from llm_quant.errors import InputError, did_you_mean, reading

logger = logging.getLogger(__name__)

_TABLE_CLUTTER = ("_", "LICENSE", "dataset_info")  # prefixes of the files that writers put beside tables

_STDLIB_PACKAGES = ("collections", "concurrent/futures", "http", "json", "logging", "urllib")
_STDLIB_NOT_WRITTEN = re.compile(r"_sysconfigdata|_opcode_metadata|site|(keyword|stringprep|this|token)\.")


def expand(name: str, key: str = "DATA") -> Path:
    if not name:
        raise InputError(f"{key} is empty. Give a file, a folder, a glob or the prefix of an indexed corpus.")
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown ~user)


def find(*names: str, key: str = "DATA", ignored: Collection[Path] = ()) -> Splits:
    """Return the files of each split, in order. A file that is named directly is never left out."""
    paths = [expand(name, key) for name in names or [""]]
    data, ignored = name_some(names, 1), {file.resolve() for file in ignored}
    files: list[Path] = []
    named: set[Path] = set()
    left_out: list[Path] = []
    with reading(f"{key} {data}"):
        for path in paths:
            if saved := saved_splits(path):
                if len(paths) > 1:
                    raise InputError(f"{key} {path} is a saved dataset. Give it alone.")
                return by_usual_names(saved)
            found, root = matches(path, key)
            if root is None:
                named.update(found)
            else:
                found = [file for file in found if not ignored or file.resolve() not in ignored]
                found, clutter = without_clutter(found, root, root != path and bool(path.name.strip("*")))
                found, sources = _without_sources_of_tokens(found)
                left_out += clutter + sources
            files += found
    if not files:
        but = f" but {name_some(left_out)}. To read one of those, name it" if left_out else ""
        raise InputError(f"{key} {data} has no files to read{but}.")
    if left_out := [path for path in left_out if path not in named]:
        logger.warning(f"Left out of {data}, as no part of a corpus: {name_some(left_out)}.")

    splits = named_splits(list(dict.fromkeys(files)))
    kept = named.union(
        *(without_copies([file for file in each if file not in named]) for each in splits.values())
    )
    if copies := sorted(set(files) - kept):
        logger.warning(f"Left out of {data}, as copies of files that are read: {name_some(copies)}.")
    return {name: [file for file in each if file in kept] for name, each in splits.items()}


def _without_sources_of_tokens(files: list[Path]) -> tuple[list[Path], list[Path]]:
    """Split off the files beside token files: their source text, or Dolma's lists of documents."""
    if suffix := min((file.suffix for file in files if _is_training_tokens(file)), default=None):
        others = {file for file in files if file.suffix != suffix}
    else:
        others = {file.with_suffix(".csv.gz") for file in files if file.suffix == ".npy"}
    return [file for file in files if file not in others], [file for file in files if file in others]


def _is_training_tokens(file: Path) -> bool:
    """Recognize train.bin or fineweb_train_000001.bin, but not transformers' training_args.bin."""
    return is_token_file(file) and bool(re.search(r"(^|[-_.])train([-_.]\d+)*$", file.stem))


def one_kind(files: list[Path], data: str) -> list[Path]:
    """Refuse a mix of formats. Return an indexed corpus's .idx, or the token files, tables or text."""
    for file in files:
        if file != unpacked(file) and unpacked(file).suffix in (*INDEXED_SUFFIXES, ".npy"):
            raise InputError(f"{file} is compressed, and token files are read in place. Unpack it.")
    if all(map(is_token_file, files)):
        return files
    if array := next((file for file in files if file.suffix == ".npy"), None):
        raise InputError(f"{data} holds the tokenized {array} among other files. Give a glob of one kind.")
    if indexed := [file for file in files if file.suffix in INDEXED_SUFFIXES]:
        prefix = indexed[0].with_suffix("")
        if len(indexed) < len(files) or any(file.with_suffix("") != prefix for file in indexed):
            raise InputError(
                f"{data} holds the tokenized {indexed[0]} among other files. "
                f"Give the prefix of one indexed corpus, as in {prefix}, or a glob that matches only text."
            )
        return [indexed[0].with_suffix(".idx")]
    tables = [file for file in files if file.suffix in TABLE_SUFFIXES]
    for file in files:
        if tables and file.suffix not in TABLE_SUFFIXES and not file.name.startswith(_TABLE_CLUTTER):
            raise InputError(
                f"{data} holds both tables, such as {tables[0]}, and {file}. Give the folder that "
                f"`save_to_disk` wrote, or a glob of one kind of file, such as *{tables[0].suffix}."
            )
    return tables or files


def matches(path: Path, key: str = "DATA") -> tuple[list[Path], Path | None]:
    """Return every file that `path` stands for, and the folder that was searched for them, if any."""
    if path.is_file():
        return [path], None
    pair = [file for suffix in INDEXED_SUFFIXES if (file := Path(f"{path}{suffix}")).is_file()]
    # A Megatron run keeps its shuffles in PREFIX/cache, beside the PREFIX.bin that it read.
    if path.is_dir() and not (pair and [each.name for each in path.iterdir()] == ["cache"]):
        return _glob(f"{glob.escape(str(path))}/**"), path
    if path.exists() and not path.is_dir():
        raise InputError(
            f"{key} {path} is a pipe or a device, and a corpus is read twice. Save it to a file."
        )
    if pair:
        return pair, None
    # A folder that exists is no pattern, whatever brackets its name has.
    root = next((folder for folder in path.parents if folder.is_dir()), Path())
    if files := _glob(str(Path(glob.escape(str(root)), path.relative_to(root)))):
        return files, root
    nearby = [each.name.removesuffix(".idx") for each in path.parent.glob("*") if each.suffix != ".bin"]
    # Megatron's tools append _text_document or _text_sentence to the prefix that they are given.
    appended = sorted(name for name in nearby if name.startswith(f"{path.name}_text_"))
    hint = f" Did you mean {appended[0]}?" if appended else did_you_mean(path.name, nearby)
    raise InputError(f"{key} {path} matches no file, folder or indexed corpus.{hint}")


def _glob(pattern: str) -> list[Path]:
    """List the matching files. Unlike `Path.glob`, this takes absolute patterns and skips hidden files."""
    found = {Path(name) for name in glob.iglob(pattern, recursive=True)}  # noqa: PTH207
    return sorted(file for file in found if not file.is_dir())


def standard_library() -> tuple[list[Path], list[Path]]:
    """Return the training and validation files of the built-in corpus: about 5 MB of Python's source."""
    root = Path(sysconfig.get_path("stdlib"))
    train: list[Path] = []
    validation: list[Path] = []
    for file in sorted(file for folder in (".", *_STDLIB_PACKAGES) for file in (root / folder).glob("*.py")):
        if not _STDLIB_NOT_WRITTEN.match(file.name) and file.stat().st_size:
            # Going by name keeps a module on the same side in every version of Python.
            held_out = zlib.crc32(file.relative_to(root).as_posix().encode()) % 20 == 0
            (validation if held_out else train).append(file)
    if not train or not validation:
        raise InputError(f"The built-in corpus is Python's own source, which {root} lacks. Set DATA.")
    return train, validation
