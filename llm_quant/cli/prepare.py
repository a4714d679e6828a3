"""Tokenize a corpus ahead of time, into PREFIX.bin and PREFIX.idx."""

import argparse
from pathlib import Path

from llm_quant.cli.output import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "data",
        nargs="+",
        metavar="DATA",
        help="text or chats, as JSON Lines, CSV or Parquet: files, folders or globs",
    )
    add("--tokenizer", default="gpt2", help='"bytes", a hub name or a path (default: gpt2)')
    add("--out", required=True, type=Path, metavar="PREFIX", help="such as corpora/web")
    add("--text-field", metavar="NAME", help="the field or column to read (default: text)")
    add(
        "--chats",
        action="store_true",
        help="read conversations, even where the records have a text field too",
    )
    add("--skip-bad-records", action="store_true", help="leave them out, and count them")


def run(arguments: argparse.Namespace) -> int:
    from llm_quant.data import load_tokenizer, prepare

    tokenizer = load_tokenizer(arguments.tokenizer)
    options = {"skip_bad_records": arguments.skip_bad_records, "text_field": arguments.text_field}
    done = prepare(arguments.data, tokenizer, arguments.out, chats=arguments.chats, **options)
    say(f"Wrote {done.bin_path} and {done.idx_path}. Use {done.bin_path.with_suffix('')} as DATA.")
    return 0
