"""Sample text from a model, or have it answer a message."""

import argparse
import contextlib
from typing import Any

from llm_quant.cli.arguments import MODEL_HELP, add_number, add_window, chosen_window
from llm_quant.cli.output import printable
from llm_quant.errors import InputError, prefixing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--prompt", default="", metavar="TEXT", help="to continue (default: a new document)")
    add(
        "--chat", action="store_true", help="answer the prompt as a user's message, through the chat template"
    )
    add("--system", metavar="TEXT", help="with --chat, a system message (default: the template's)")
    add_number(parser, "--max-tokens N", "the most tokens to add", 100)
    add_window(parser)
    add_number(parser, "--temperature T", "0 always takes the likeliest token", 0.8, least=0.0)
    add_number(parser, "--top-k K", "sample among the K likeliest tokens", 40)
    add_number(parser, "--seed N", "the same seed gives the same text", 0, least=0)


def run(arguments: argparse.Namespace) -> int:
    _check_texts(arguments)
    from llm_quant.checkpoints.pretrained import open_pretrained
    from llm_quant.inference.generate import generate
    from llm_quant.inference.load import load_model

    source = open_pretrained(arguments.model)
    tokenizer, window = source.tokenizer(), chosen_window(arguments, source)
    prompt = _chat_prompt(arguments, tokenizer) if arguments.chat else arguments.prompt
    options = {name: getattr(arguments, name) for name in ("max_tokens", "temperature", "top_k", "seed")}
    model, stop_ids = load_model(source, may_keep_adapters=True), _ends_of_turn(tokenizer)
    _write("" if arguments.chat else arguments.prompt)
    try:
        generate(model, tokenizer, prompt, window=window, stop_ids=stop_ids, write=_write, **options)
    finally:
        _write("\n")
    return 0


def _check_texts(arguments: argparse.Namespace) -> None:
    if arguments.chat and not arguments.prompt:
        raise InputError("--chat needs a message to answer. Give it as --prompt.")
    if arguments.system is not None and not arguments.chat:
        raise InputError("--system has no effect without --chat.")
    for name in ("prompt", "system"):
        try:
            (getattr(arguments, name) or "").encode()
        except UnicodeEncodeError:
            raise InputError(f"--{name} is not UTF-8. Check the terminal's encoding.") from None


def _chat_prompt(arguments: argparse.Namespace, tokenizer: Any) -> list[int]:
    from llm_quant.data import ChatTemplate

    said = {"system": arguments.system, "user": arguments.prompt}
    messages = [{"role": role, "content": text} for role, text in said.items() if text is not None]
    with prefixing("--chat"):
        return ChatTemplate(tokenizer).prompt(messages)


def _ends_of_turn(tokenizer: Any) -> list[int]:
    """Return the ids that end an answer. They apply without --chat too, as a prompt may spell a chat out."""
    from llm_quant.data import ChatTemplate

    with contextlib.suppress(InputError):  # there is no template
        return ChatTemplate(tokenizer).end_ids
    return []


def _write(text: str) -> None:
    print(printable(text), end="", flush=True)
