"""Sample text from a model."""

import argparse

from llm_quant.cli.arguments import MODEL_HELP, add_number
from llm_quant.cli.output import say
from llm_quant.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="to continue (default: a new document)")
    add_number(parser, "--max-tokens N", "the most tokens to add", 100)
    add_number(parser, "--temperature T", "0 always takes the likeliest token", 0.8, least=0.0)
    add_number(parser, "--top-k K", "sample among the K likeliest tokens", 40)
    add_number(parser, "--seed N", "the same seed gives the same text", 0, least=0)


def run(arguments: argparse.Namespace) -> int:
    from llm_quant.checkpoints.pretrained import open_pretrained
    from llm_quant.inference.generate import generate
    from llm_quant.inference.load import load_model

    try:
        arguments.prompt.encode()
    except UnicodeEncodeError:
        raise InputError("--prompt is not UTF-8. Check the terminal's encoding.") from None
    source = open_pretrained(arguments.model)
    options = {name: getattr(arguments, name) for name in ("max_tokens", "temperature", "top_k", "seed")}
    text = generate(load_model(source), source.tokenizer(), arguments.prompt, window=source.window, **options)
    say(arguments.prompt + text)
    return 0
