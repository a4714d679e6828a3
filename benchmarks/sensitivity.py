"""`llm-quant sensitivity` against scoring one layer at a time: their rank correlation, and their times.

python benchmarks/sensitivity.py --data FILE [--model MODEL] [--recipe NAME]
"""

import argparse
import time

import numpy as np
import torch

from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.data import read_tokens
from llm_quant.experiments.markdown import print_table
from llm_quant.inference.evaluate import evaluate
from llm_quant.inference.load import load_model
from llm_quant.inference.sensitivity import sensitivities
from llm_quant.models.protocol import Model
from llm_quant.precision import apply_quantization
from llm_quant.precision.recipes.choices import parse_quantization


def one_at_a_time(model: Model, names: list[str], recipe: str, windows: torch.Tensor) -> list[float]:
    tokens, window = windows.flatten().numpy(), windows.shape[1]

    def loss(quantization: dict[str, str | None]) -> float:
        apply_quantization(model, {"decoder": None, **quantization})
        return evaluate(model, tokens, range(0, len(tokens), window), window, lambda _: None).loss

    costs = np.array([loss({name: recipe}) for name in names])
    return list(costs - loss({}))


def rank_correlation(first: list[float], second: list[float]) -> float:
    return float(np.corrcoef(*(np.argsort(np.argsort(each)) for each in (first, second)))[0, 1])


@torch.no_grad()
def plant_outlier(model: Model, block: int) -> None:
    """Make one input in 16 of the block's MLP 200 times as large, without changing the model's output.

    A single outlier would spoil only its own block of scales, which costs a block-scaled recipe little.
    """
    planted = model.blocks[block]
    planted.norm2.weight[::16] *= 200
    planted.norm2.bias[::16] *= 200
    planted.mlp.linear_1.weight[:, ::16] /= 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--recipe", default="nvfp4")
    parser.add_argument("--windows", type=int, default=8, help="how many windows of 256 tokens to score")
    arguments = parser.parse_args()
    source = open_pretrained(arguments.model)
    tokens = read_tokens(arguments.data, source.tokenizer())[: arguments.windows * 256]
    model, windows = load_model(source), torch.from_numpy(tokens.astype("int64")).view(-1, 256)

    torch.manual_seed(0)
    began = time.process_time()
    layers = sensitivities(model, parse_quantization(arguments.recipe), windows, lambda _: None)
    between = time.process_time()
    scored = one_at_a_time(model, [each.name for each in layers], arguments.recipe, windows)
    share = (between - began) / (time.process_time() - between)
    rows = (
        [each.name, f"{each.cost:+.5f}", f"{cost:+.5f}"] for each, cost in zip(layers, scored, strict=True)
    )
    print_table(["layer", "estimated", "scored"], rows)
    print()
    correlation = rank_correlation([each.cost for each in layers], scored)
    print(
        f"Rank correlation {correlation:.2f}, in {share:.2f} of the processor time ({between - began:.0f} s)."
    )
    mildest = next(each.name for each in reversed(layers) if each.name.endswith("mlp.linear_1"))
    plant_outlier(model, int(mildest.split(".")[1]))
    first, second, *_ = sensitivities(model, parse_quantization(arguments.recipe), windows, lambda _: None)
    print(f"With an outlier in {mildest}:", *(f"{each.name} {each.cost:+.4f}" for each in (first, second)))


if __name__ == "__main__":
    main()
