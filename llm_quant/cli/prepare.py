"""Tokenize a corpus ahead of time, into PREFIX.bin and PREFIX.idx."""

import argparse
from pathlib import Path

from llm_quant.cli.output import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help="JSON Lines, text, CSV or Parquet: files, folders or globs")
    add("--tokenizer", default="gpt2", help='"bytes", a hub name or a path (default: gpt2)')
    add("--out", required=True, type=Path, metavar="PREFIX", help="such as corpora/web")
    add("--text-field", metavar="NAME", help="the field or column to read (default: text)")
    add("--skip-bad-records", action="store_true", help="leave them out, and count them")


def run(arguments: argparse.Namespace) -> int:
    from llm_quant.data import load_tokenizer, prepare

    tokenizer = load_tokenizer(arguments.tokenizer)
    options = {"skip_bad_records": arguments.skip_bad_records, "text_field": arguments.text_field}
    done = prepare(arguments.data, tokenizer, arguments.out, **options)
    say(f"Wrote {done.bin_path} and {done.idx_path}. Use {done.bin_path.with_suffix('')} as DATA.")
    return 0
