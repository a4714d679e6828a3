"""Users' files to an indexed corpus, for the cache or, with `prepare`, for a place of their choice."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from llm_quant.data.chats.encode import encode_chats
from llm_quant.data.chats.records import holds_chats
from llm_quant.data.files.find import find, one_kind
from llm_quant.data.files.splits import locate
from llm_quant.data.kinds import INDEXED_SUFFIXES, has_sheet_name, name_some
from llm_quant.data.progress import with_progress
from llm_quant.data.readers.documents import CHAT_FIELDS, OnBadRecord, is_plain_text
from llm_quant.data.readers.text import read_head
from llm_quant.data.rules import RULES
from llm_quant.data.tokens.encode import encode_files
from llm_quant.data.tokens.indexed import SCAN_BLOCK_TOKENS, Run, check_ids, pair, write_indexed
from llm_quant.data.tokens.rows import Rows, has_ids
from llm_quant.data.tokens.shards import open_shards
from llm_quant.data.tokens.tokenizer import Tokenizer
from llm_quant.errors import InputError, counted

logger = logging.getLogger(__name__)

_SKIPPED = "bad records skipped"


@dataclass(frozen=True)
class Prepared:
    documents: int
    tokens: int
    bin_path: Path
    idx_path: Path


def prepare(
    data: str | Sequence[str],
    tokenizer: Tokenizer,
    prefix: Path,
    *,
    skip_bad_records: bool = False,
    text_field: str | None = None,
    chats: bool = False,
) -> Prepared:
    """Tokenize `data` into PREFIX.bin and PREFIX.idx, which appear only once complete and replace nothing."""
    if chats and text_field is not None:
        raise InputError("--chats reads conversations, and --text-field plain text. Leave one out.")
    names = [data] if isinstance(data, str) else data
    prefix = Path(prefix)
    if prefix.is_dir():
        raise InputError(f"--out {prefix} is a folder. Add a name for the files, as in {prefix / 'corpus'}.")
    if prefix.suffix in INDEXED_SUFFIXES:
        prefix = prefix.with_suffix("")
    splits, data = find(*names, ignored=pair(prefix)), name_some(names, 1)
    if len(splits) > 1:
        raise InputError(
            f"{data} has the splits {', '.join(splits)}, and an indexed corpus holds one. Give it as DATA, "
            f"or prepare each split apart, for DATA and VAL_DATA: {locate(splits)}."
        )
    files = one_kind(next(iter(splits.values())), data)
    is_arrays = files[0].suffix == ".npy"
    if files[0].suffix in INDEXED_SUFFIXES or (is_arrays and (chats or text_field is not None)):
        raise InputError(f"{data} is tokenized already. Give it as DATA, or give `prepare` the text.")
    if text_field is not None and all(is_plain_text(file, text_field) for file in files):
        check_sheets(files, text_field)
        raise InputError(f"--text-field {text_field}: {data} is plain text, and has no fields.")
    try:
        if chats or (not is_arrays and text_field is None and holds_chats(files)):
            return tokenize_chats(files, data, tokenizer, prefix, skip_bad_records)
        if not is_arrays and (text_field is not None or not has_ids(files)):
            return tokenize(files, data, tokenizer, prefix, skip_bad_records, text_field or "text")
        if skip_bad_records:
            logger.warning("--skip-bad-records is not used: it is for text, and this is tokenized already.")
        if is_arrays:
            return _copy_arrays(files, data, tokenizer, prefix)
        return copy_rows(Rows(files, data, tokenizer), prefix)
    except FileExistsError as error:
        raise InputError(
            f"--out {prefix} would overwrite {error.filename}, which holds something else. "
            f"Choose another, or first remove {' and '.join(map(str, filter(Path.exists, pair(prefix))))}."
        ) from None
    except OSError as error:
        raise InputError(f"--out {prefix} cannot be written: {error.strerror}. Choose another.") from None


def tokenize(
    files: list[Path],
    source: str,
    tokenizer: Tokenizer,
    prefix: Path,
    skip: bool = False,
    field: str = "text",
    rules: int = RULES,
) -> Prepared:
    counts, count_skipped = _start(files, source, tokenizer)
    if rules >= 3:
        check_sheets(files, field)
    encoded = encode_files(files, tokenizer, count_skipped if skip else None, field, rules)
    runs = _watched(encoded, source, counts)
    documents, tokens = write_indexed(prefix, runs, tokenizer.vocab_size, tokenizer.eos_id)
    logger.info(f"Tokenized {counted(documents, 'document')} into {tokens:,} tokens{_describe(counts)}")
    return Prepared(documents, tokens, *pair(prefix))


def tokenize_chats(
    files: list[Path], source: str, tokenizer: Tokenizer, prefix: Path, skip: bool = False
) -> Prepared:
    counts, count_skipped = _start(files, source, tokenizer)
    encoded = encode_chats(files, tokenizer, counts, count_skipped if skip else None)
    runs = _watched(((marked, True) for marked in encoded), source, counts)
    chats, tokens = write_indexed(prefix, runs, tokenizer.vocab_size, end_id=None, are_chats=True)
    logger.info(f"Tokenized {counted(chats, 'conversation')} into {tokens:,} tokens{_describe(counts)}")
    return Prepared(chats, tokens, *pair(prefix))


def _start(files: list[Path], source: str, tokenizer: Tokenizer) -> tuple[Counter[str], OnBadRecord]:
    """Announce the work. Return the counts for its last line, and a function that counts a skipped record."""
    counts: Counter[str] = Counter()

    def count_skipped(place: str) -> None:
        counts[_SKIPPED] += 1
        if counts[_SKIPPED] <= 3:
            logger.warning(f"Skipping a bad record: {place}")

    several = f" ({len(files):,} files)" if len(files) > 1 else ""
    logger.info(f"Tokenizing {source}{several} with {tokenizer.name}")
    return counts, count_skipped


def check_sheets(files: list[Path], field: str = "text") -> None:
    """Refuse a corpus of CSV files without a text column. Among other files, such a file gets a warning."""
    sheets = list(filter(has_sheet_name, files))
    without_column = (file for file in sheets if is_plain_text(file, field) and read_head(file).strip())
    if sheet := next(without_column, None):
        start = read_head(sheet).strip().partition("\n")[0][:100]
        problem = f'{sheet} has no column named "{field}". It starts with {start!r}'
        if len(sheets) == len(files):
            raise InputError(
                f"{problem}. Name the column so in a header, or give its name to `llm-quant prepare "
                f"--text-field`. To train on the whole file as one text, rename it to .txt. {CHAT_FIELDS}"
            )
        logger.warning(f"Warning: {problem}, and is read as one document, with all its columns.")


def copy_rows(rows: Rows, prefix: Path) -> Prepared:
    runs = _watched(rows.runs(), rows.source, rows.counts)
    count, tokens = write_indexed(prefix, runs, rows.tokenizer.vocab_size, end_id=None)
    logger.info(f"Copied {counted(count, 'row')} of {rows.source}: {tokens:,} tokens{_describe(rows.counts)}")
    return Prepared(count, tokens, *pair(prefix))


def _copy_arrays(files: list[Path], source: str, tokenizer: Tokenizer, prefix: Path) -> Prepared:
    tokens = open_shards(files, tokenizer).tokens

    def runs() -> Iterator[Run]:
        for start in range(0, len(tokens), SCAN_BLOCK_TOKENS):
            ids = tokens[start : start + SCAN_BLOCK_TOKENS]
            check_ids(ids, start, source, tokenizer)  # before they are narrowed to the corpus's type
            *ended, rest = np.split(ids, np.flatnonzero(ids == tokenizer.eos_id) + 1)
            yield from ((document, True) for document in ended)
            if len(rest):
                yield rest, start + len(ids) == len(tokens)

    watched = _watched(runs(), source, Counter())
    documents, count = write_indexed(prefix, watched, tokenizer.vocab_size, end_id=None)
    logger.info(f"Copied {counted(documents, 'document')} of {source}: {count:,} tokens")
    return Prepared(documents, count, *pair(prefix))


def _watched(runs: Iterable[Run], source: str, counts: Counter[str]) -> Iterator[Run]:
    """Yield the runs and log their progress. Raise an error at the end if they held no tokens."""
    tokens = 0
    runs = with_progress(runs, lambda _: f"{tokens:,} tokens so far")
    for run in runs:
        tokens += len(run[0])
        yield run
    if not tokens:  # raised from in here, it leaves no files behind
        raise InputError(f"{source} holds no text{_describe(counts)}.")


def _describe(counts: Counter[str]) -> str:
    return "".join(f"; {what}: {count:,}" for what, count in counts.items() if count)
