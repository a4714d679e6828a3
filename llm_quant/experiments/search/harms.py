"""A recipe's harm in each matmul, which is its sensitivity on the baseline's final weights."""

import math
import statistics
from pathlib import Path

import torch

from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.data import RULES
from llm_quant.data.blend import BlendedValidation
from llm_quant.errors import InputError
from llm_quant.experiments.compare.results import FEWEST_VALIDATED_TOKENS
from llm_quant.experiments.search.assignment import ALL
from llm_quant.experiments.search.proposal import Harms
from llm_quant.inference.load import load_model
from llm_quant.inference.sensitivity import TOKENS, Windows, first_windows, sensitivities
from llm_quant.precision.recipes.choices import parse_quantization
from llm_quant.run_setup.build.data import build_loaders, open_data
from llm_quant.run_setup.check.run import Setup


def validation_windows(setup: Setup) -> list[Windows]:
    """Return the first validation windows, as many as a sensitivity takes. Each corpus has its share."""
    loader = build_loaders(setup, open_data(setup, RULES), 0)[1]
    if (count := loader.scored) < FEWEST_VALIDATED_TOKENS:
        raise InputError(
            f"The runs would validate on {count:,} tokens, and a verdict takes "
            f"{FEWEST_VALIDATED_TOKENS:,}. Set VAL_DATA, or raise EVAL_BATCHES or SPLIT's second share."
        )
    parts = loader.sources.values() if isinstance(loader, BlendedValidation) else [(1, loader)]
    return [first_windows(part, math.ceil(share * TOKENS / part.seq_length)) for share, part in parts]


def measure_harms(runs: list[Path], recipes: list[str], windows: list[Windows]) -> Harms:
    """Average harms over the runs. Fprop's is the second-order term only: training adapts to the first."""
    found: dict[str, dict[str, list[tuple[float, ...]]]] = {name: {} for name in recipes}
    for run in runs:
        model = load_model(open_pretrained(str(run)))
        for name in recipes:
            torch.manual_seed(0)
            for each in sensitivities(model, parse_quantization(name), windows, lambda _: None):
                errors = ((error or 0) ** 2 for error in (each.grad_input_error, each.grad_weight_error))
                found[name].setdefault(each.name, []).append((each.second_order, *errors))
    return {
        name: {
            layer: dict(zip(ALL, map(statistics.fmean, zip(*by_run, strict=True)), strict=True))
            for layer, by_run in layers.items()
        }
        for name, layers in found.items()
    }
