"""What a file's name says about its content."""

import re
from collections.abc import Sequence
from pathlib import Path

INDEXED_SUFFIXES = (".bin", ".idx")
TOKEN_SUFFIXES = (*INDEXED_SUFFIXES, ".npy")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
MARKUP_SUFFIXES = (".md", ".mdx", ".rst", ".html", ".tex")
SHEET_SUFFIXES = (".csv", ".tsv", ".tab")
TABLE_SUFFIXES = (".arrow", ".parquet", ".feather")

_COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
_CODE = re.compile(
    r".*\.(pyi?|ipynb|sh|bash|zsh|bat|ps1|sbatch|slurm|r|jl|lua|pl|perl|rb|php|[jt]sx?|css|sql|java|scala"
    r"|kt|cs|go|rs|swift|c|cc|cpp|cu|h|hpp|ya?ml|toml|cfg|ini)|makefile|dockerfile",
    re.IGNORECASE,
)


def is_code(file: Path) -> bool:
    """Tell whether the file is source code, or a program's settings."""
    # In corpora of several languages, train.pl is Polish and valid.cs is Czech.
    is_language = re.fullmatch(r"(.*\.)?(train|valid|dev|test)\.(pl|cs)", file.name)
    return bool(_CODE.fullmatch(file.name)) and not is_language


def is_records(file: Path) -> bool:
    return unpacked(file).suffix.lower() in (*JSON_LINES_SUFFIXES, *TABLE_SUFFIXES, *TOKEN_SUFFIXES)


def is_token_file(file: Path) -> bool:
    """Tell whether this is a .npy, or a .bin with no index. One with Megatron's name has lost its index."""
    is_megatrons = file.stem.endswith(("_document", "_sentence")) or file.with_suffix(".idx").exists()
    return file.suffix == ".npy" or (file.suffix == ".bin" and not is_megatrons)


def has_sheet_name(file: Path) -> bool:
    return unpacked(file).suffix.lower() in SHEET_SUFFIXES


def unpacked(file: Path) -> Path:
    """Return the name that the file gets when it is decompressed."""
    return file.with_suffix("") if file.suffix.lower() in _COMPRESSED_SUFFIXES else file


def name_some(paths: Sequence[Path | str], count: int = 5) -> str:
    more = f" and {len(paths) - count:,} more" if len(paths) > count else ""
    return ", ".join(map(str, paths[:count])) + more
