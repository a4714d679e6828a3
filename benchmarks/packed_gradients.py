"""How far `SAVED_ACTIVATIONS` moves pretrained models' gradients: the table in docs/memory.md.

python -m benchmarks.packed_gradients [--model NAME]... [--build KIND]... [--compile] [--checkpoint]

Each gradient is of 2 × 128 tokens without dropout, and is compared with that of the same model unpacked.
"""

import argparse
import contextlib
import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from llm_quant import QuantPlugin, launch
from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.compat.compiler import compiler_settings
from llm_quant.experiments.markdown import print_table
from llm_quant.models import QuantGPT, TransformersLM
from llm_quant.precision.activations.packing import BUILT_IN
from llm_quant.precision.formats.dtypes import find_dtype
from llm_quant.run_setup.build.compilation import inductor_options

MODELS = ("EleutherAI/pythia-14m", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
BUILDS = ("transformers", "TransformersLM", "QuantGPT")
TEXT = Path(__file__).parents[1] / "LICENSE"
CPU = torch.device("cpu")


class Errors(NamedTuple):
    """The gradients' relative errors, and the bytes kept as a share of those kept without packing."""

    whole: float
    median: float  # of the parameters
    worst: float
    worst_name: str
    kept: float


def load(name: str, build: str, dtype: str = "fp32", checkpoint: bool = False) -> Any:
    if build == "TransformersLM":
        return TransformersLM(pretrained=name, dtype=dtype, checkpoint=checkpoint)
    if build == "QuantGPT":
        start = open_pretrained(name, model_type=QuantGPT)
        arguments = {key: value for key, value in start.spec.to_arguments().items() if "dtype" not in key}
        with torch.device("meta"):
            model = QuantGPT(**{**arguments, "dtype": dtype, "checkpoint": checkpoint})
        model.fill(start.weight, CPU)
        return model
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False).to(find_dtype(dtype))
    if checkpoint:
        theirs.gradient_checkpointing_enable({"use_reentrant": False})
    return theirs


def token_ids(name: str, text: Path = TEXT) -> torch.Tensor:
    words = " ".join(text.read_text().split()[:400])
    return torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(words).input_ids[:256]).view(2, 128)


def one_pass(model: Any, ids: torch.Tensor, setting: str | None, is_compiled: bool) -> tuple[dict, int]:
    """Return the gradients by name, and the bytes that were kept."""
    from colossalai.booster import Booster

    booster = Booster(plugin=QuantPlugin(saved_activations=setting))
    boosted, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model.parameters()))
    blocks = max((each for each in model.modules() if isinstance(each, torch.nn.ModuleList)), key=len)
    for block in blocks if is_compiled else ():
        block.compile(dynamic=False, options=inductor_options(CPU))
    for module in model.modules():  # transformers checkpoints only in training mode
        module.training = getattr(module, "gradient_checkpointing", False)
    with compiler_settings(CPU), optimizer.activations.measuring() as kept:
        output = boosted(input_ids=ids, labels=ids)
        booster.backward(getattr(output, "loss", output), optimizer)
    return {name: param.grad.float() for name, param in model.named_parameters()}, kept[0]


def errors(packed: tuple[dict, int], exact: tuple[dict, int]) -> Errors:
    names = list(exact[0])
    gaps = torch.stack([(packed[0][name] - exact[0][name]).norm() for name in names])
    norms = torch.stack([exact[0][name].norm() for name in names])
    shares = (gaps / norms).tolist()
    worst = max(zip(shares, names, strict=True))
    return Errors(
        (gaps.norm() / norms.norm()).item(), statistics.median(shares), *worst, packed[1] / exact[1]
    )


def rows(given: argparse.Namespace) -> Iterator[list[str]]:
    for name, build in itertools.product(given.model or MODELS, given.build or BUILDS):
        ids, exact = token_ids(name, given.text), None
        for setting in (None, *(given.setting or BUILT_IN)):
            result = one_pass(load(name, build, given.dtype, given.checkpoint), ids, setting, given.compile)
            exact = exact or result
            if setting is not None:
                whole, median, worst, worst_name, kept = errors(result, exact)
                figures = [f"{whole:.1%}", f"{median:.1%}", f"{worst:.1%}, {worst_name}", f"{kept:.2f}"]
                yield [name, build, setting, *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", action="append", metavar="NAME")
    parser.add_argument("--build", action="append", choices=BUILDS)
    parser.add_argument("--setting", action="append", choices=BUILT_IN)
    parser.add_argument("--dtype", default="fp32")
    parser.add_argument("--text", type=Path, default=TEXT)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--checkpoint", action="store_true")
    given = parser.parse_args()
    titles = ["model", "as", "setting", "whole gradient", "median parameter", "worst parameter", "bytes kept"]
    with contextlib.closing(launch()):
        print_table(titles, rows(given), text_columns=(0, 1, 2, 5))


if __name__ == "__main__":
    main()
