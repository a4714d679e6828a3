"""Sample text from a model."""

import argparse

from llm_quant.cli.arguments import MODEL_HELP, at_least
from llm_quant.cli.output import printable
from llm_quant.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "--prompt", default="", metavar="TEXT", help="the text to continue (default: start a new document)"
    )
    parser.add_argument(
        "--max-tokens",
        type=at_least(1),
        default=100,
        metavar="N",
        help="the most tokens to add (default: 100)",
    )
    parser.add_argument(
        "--temperature",
        type=at_least(0, float),
        default=0.8,
        metavar="T",
        help="0 always takes the likeliest token (default: 0.8)",
    )
    parser.add_argument(
        "--top-k",
        type=at_least(1),
        default=40,
        metavar="K",
        help="sample among the K likeliest tokens (default: 40)",
    )
    parser.add_argument(
        "--seed",
        type=at_least(0),
        default=0,
        metavar="N",
        help="the same seed gives the same text (default: 0)",
    )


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
    print(printable(arguments.prompt + text))
    return 0
