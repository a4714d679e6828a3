"""Rank a model's layers by what a recipe costs in each."""

import argparse
import dataclasses
import json
import re
from collections import defaultdict
from typing import TYPE_CHECKING

from rich.table import Table
from rich.text import Text

from llm_quant.cli.arguments import MODEL_HELP, add_number, add_quantization, add_window, chosen_window
from llm_quant.cli.output import new_console, new_table, printable, progress_bar
from llm_quant.errors import InputError

if TYPE_CHECKING:
    from llm_quant.inference.sensitivity import Sensitivity

_ROWS = 12
_SHADES = " ░▒▓█"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--data", required=True, metavar="FILE", help="text or chats, in any file that DATA takes")
    add_quantization(parser, "the recipe to try")
    add_number(parser, "--max-windows N", "use the first N windows (default: as many as hold 4,096 tokens)")
    add_window(parser)
    add("--json", action="store_true", help="print one JSON object, with every layer")


def run(arguments: argparse.Namespace) -> int:
    import torch

    from llm_quant.checkpoints.pretrained import open_pretrained
    from llm_quant.compat.allocator import keep_freed_memory
    from llm_quant.data import Chats, read_tokens
    from llm_quant.inference.evaluate import chat_batches
    from llm_quant.inference.load import load_model
    from llm_quant.inference.sensitivity import TOKENS, Windows, first_windows, sensitivities
    from llm_quant.precision.inspection.reach import warn_of_unreached_weights
    from llm_quant.precision.layers.apply import QuantizableLayers
    from llm_quant.precision.recipes.choices import parse_quantization_flags
    from logging_hooks import strict_json

    quantization = parse_quantization_flags(arguments.quantization)
    source = open_pretrained(arguments.model)
    if not any(QuantizableLayers(source.spec.in_fp32().skeleton()).choose(quantization).values()):
        raise InputError("There is no recipe to try. Give one, as in --quantization nvfp4.")
    window = chosen_window(arguments, source)
    tokens = read_tokens(arguments.data, source.tokenizer())
    if len(tokens) < 2:
        raise InputError(f"{arguments.data} has fewer than 2 tokens, so there is nothing to predict.")
    window = min(window, len(tokens))
    most = arguments.max_windows or -(-TOKENS // window)
    if isinstance(tokens, Chats):
        windows = first_windows(chat_batches(tokens, window, most, source), most)
    else:
        ids = torch.from_numpy(tokens[: min(most, len(tokens) // window) * window].astype("int64"))
        windows = Windows(ids.view(-1, window), ids.view(-1, window))
    count = len(windows.ids)

    torch.manual_seed(0)  # for the tokens that are drawn, and stochastic rounding
    model = load_model(source)
    warn_of_unreached_weights(model, quantization)
    keep_freed_memory(model.head.weight.device)
    with progress_bar("Measuring", count) as advance:
        layers = sensitivities(model, quantization, [windows], advance)
    about = {"tokens": windows.scored, "windows": count, "window": window}
    if arguments.json:
        print(json.dumps(strict_json({"layers": [dataclasses.asdict(each) for each in layers], **about})))
        return 0
    console, total = new_console(), sum(each.cost for each in layers)
    kind = "tokens of answers" if isinstance(tokens, Chats) else "tokens"
    console.print(_worst(layers), *filter(None, [_map(layers)]))
    console.print(
        f"A cost is an estimate, in nats a token, for the recipe on that layer's forward matmul alone. "
        f"All {len(layers):,} add up to {total:+.4f}, over {about['tokens']:,} {kind}.",
        soft_wrap=True,
    )
    return 0


def _worst(layers: list["Sensitivity"]) -> Table:
    numbers = ["cost", "error of grad_input", "error of grad_weight"]
    table = new_table(
        ["layer" if len(layers) <= _ROWS else f"the worst {_ROWS} layers", "recipe", *numbers], numbers
    )
    for each in layers[:_ROWS]:
        errors = (
            "" if error is None else f"{error:.1%}"
            for error in (each.grad_input_error, each.grad_weight_error)
        )
        table.add_row(Text(printable(each.name)), Text(printable(each.recipe)), f"{each.cost:+.5f}", *errors)
    return table


def _map(layers: list["Sensitivity"]) -> Table | None:
    """The costs by block and kind of layer. Shades follow their square root, so that small ones show."""
    from llm_quant.precision.inspection.names import place_of

    places: dict[tuple[int, str], float] = defaultdict(float)
    for each in layers:
        if place := place_of(each.name):  # a column for each of a hundred experts would not fit
            places[place[0], re.sub(r"\.\d+(?=\.|$)", ".*", place[1])] += each.cost
    if not places:
        return None
    kinds, worst = sorted({kind for _, kind in places}), max(*places.values(), 1e-30)

    def cell(cost: float | None) -> str:
        if cost is None:
            return ""
        share = (max(cost, 0) / worst) ** 0.5 if abs(cost) < float("inf") else 1
        return f"{cost:+.5f} {2 * _SHADES[round(min(share, 1) * (len(_SHADES) - 1))]}"

    table = new_table(["block", *map(printable, kinds)], ["block", *kinds])
    for block in sorted({block for block, _ in places}):
        table.add_row(str(block), *(cell(places.get((block, kind))) for kind in kinds))
    return table
