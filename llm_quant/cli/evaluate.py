"""Give a model's loss and perplexity on a text, and its KL divergence from another model."""

import argparse
import dataclasses
import json
from typing import Any

from llm_quant.cli.arguments import MODEL_HELP, add_number, add_quantization, add_window, chosen_window
from llm_quant.cli.output import progress_bar, say
from llm_quant.errors import InputError, prefixing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--data", required=True, metavar="FILE", help="text or chats, in any file that DATA takes")
    add("--reference", metavar="MODEL", help="add the KL divergence from this model, and the top-1 agreement")
    add_number(parser, "--max-windows N", "score only the first N windows")
    add_window(parser)
    add_number(parser, "--stride N", "tokens from one window's start to the next (default: no overlap)")
    add_quantization(parser, "score under a recipe")
    add("--as-trained", action="store_true", help="compute in the run's dtypes and recipes, not fp32")
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    import torch

    from llm_quant.checkpoints.pairing import check_predicts
    from llm_quant.checkpoints.pretrained import open_pretrained
    from llm_quant.checkpoints.rounding import describe_rounding
    from llm_quant.compat.allocator import keep_freed_memory
    from llm_quant.data import Chats, read_tokens
    from llm_quant.inference.evaluate import chat_batches, evaluate, evaluate_batches, window_starts
    from llm_quant.inference.load import load_model
    from llm_quant.precision.recipes.choices import parse_quantization_flags
    from logging_hooks import strict_json

    quantization = parse_quantization_flags(arguments.quantization)
    source = open_pretrained(arguments.model)
    window = chosen_window(arguments, source)
    stride = arguments.stride or window
    if stride > window:
        raise InputError(f"--stride {stride} would skip text. It can be at most the window, {window}.")
    tokenizer, reference = source.tokenizer(), None
    if arguments.reference is not None:
        reference = open_pretrained(arguments.reference, "--reference")
        with prefixing(f"--reference {reference.name}"):
            check_predicts(reference, tokenizer, window, "--window")
    tokens = read_tokens(arguments.data, tokenizer)
    if len(tokens) < 2:
        raise InputError(f"{arguments.data} has fewer than 2 tokens, so there is nothing to predict.")
    chats = None
    if isinstance(tokens, Chats):
        if stride != window:
            raise InputError(f"--stride would cut the conversations of {arguments.data}. Leave it out.")
        chats = chat_batches(tokens, window, arguments.max_windows, *filter(None, (source, reference)))

    torch.manual_seed(0)  # a recipe may round stochastically
    model = load_model(source, quantization, arguments.as_trained, may_keep_adapters=True)
    other = None if reference is None else load_model(reference, may_keep_adapters=True)
    keep_freed_memory(model.head.weight.device)
    starts = window_starts(len(tokens), window, stride)[: arguments.max_windows]
    with progress_bar("Scoring", len(starts) if chats is None else chats.windows) as advance:
        if chats is None:
            score = evaluate(model, tokens, starts, window, advance, other)
        else:
            score = evaluate_batches(model, chats, advance, other)
    precision = _precision(model)
    if rounding := describe_rounding(source):
        precision = f"{precision}, with {rounding}"
    if arguments.json:
        about = {"precision": precision, "step": source.step, "run_status": source.run_state}
        known = {
            key: value for key, value in (dataclasses.asdict(score) | about).items() if value is not None
        }
        print(json.dumps(strict_json(known)))
    else:
        print(f"loss {score.loss:.5f}   perplexity {score.perplexity:,.2f}")
        if reference is not None:
            against = f"against {reference.name}"
            say(f"KL divergence {score.kl:.5f}   top-1 agreement {score.top1_agreement:.2%}   {against}")
        kind, apart = ("tokens", f", stride {stride}") if chats is None else ("tokens of answers", "")
        print(f"{score.tokens:,} {kind} predicted in {score.windows:,} windows of {score.window}{apart}")
        say(f"computed in: {precision}")
        if source.step is not None:
            state = f" (run {source.run_state})" if source.run_state else ""
            print(f"weights of step {source.step:,}{state}")
    return 0


def _precision(model: Any) -> str:
    from llm_quant.precision import describe_precision

    parts = describe_precision(model, model.head.weight.device.type)
    named = [
        f"{part.component} {part.recipe or part.computed}"
        + ("" if part.names == "all" else f" in {part.names}")
        + f" ({'native' if part.native else 'emulated'})"
        for part in parts
        if part.recipe or part.computed != "fp32"
    ]
    if len(named) < len(parts):
        named.append("otherwise fp32" if named else "fp32")
    return ", ".join(named)
