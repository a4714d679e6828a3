"""Write trained weights for transformers, llama.cpp or vLLM."""

import argparse
from pathlib import Path

from llm_quant.cli.output import say, size
from llm_quant.errors import InputError
from llm_quant.serving.formats import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a run folder, one of its checkpoints, an export, or a model's folder or hub name"
    parser.add_argument("model", metavar="MODEL", help=text)
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty folder, or FILE.gguf")
    kinds = parser.add_mutually_exclusive_group()
    text = "write the trained codes and scales: gguf for llama.cpp, compressed-tensors for vLLM"
    kinds.add_argument("--format", choices=FORMATS, help=text)
    text = "store integer-trained weights in 8, 4 or 2 bits, for llm-quant and not for transformers"
    kinds.add_argument("--packed", action="store_true", help=text)
    text = "write a run's adapters alone, for PEFT (by default they are merged into the weights)"
    kinds.add_argument("--adapter", action="store_true", help=text)
    text = "write the base that a run's adapters were trained on, without them"
    parser.add_argument("--base", action="store_true", help=text)
    text = "fp32, bf16 or fp16, for what stays wide (default: the model's, unless that would lose something)"
    parser.add_argument("--dtype", help=text)


def run(arguments: argparse.Namespace) -> int:
    from llm_quant.checkpoints.export import adapted, export
    from llm_quant.checkpoints.pretrained import open_pretrained
    from llm_quant.checkpoints.rounding import describe_rounding
    from llm_quant.precision.formats.dtypes import find_dtype

    dtype = find_dtype(arguments.dtype)
    if arguments.dtype is not None and dtype is None:
        raise InputError(f"--dtype {arguments.dtype}: use fp32, bf16 or fp16. Fewer bits come from a recipe.")
    if arguments.packed and dtype is not None:
        raise InputError("--packed keeps the other weights as they were trained. Leave out --dtype.")
    if arguments.adapter and (arguments.base or dtype is not None):
        raise InputError("--adapter writes only the adapters, in fp32. Leave out --base and --dtype.")
    source = open_pretrained(arguments.model)
    source = adapted(source, "--base").base if arguments.base else source
    written = export(source, arguments.out, arguments.packed, arguments.format, dtype, arguments.adapter)
    what = "adapters" if arguments.adapter else describe_rounding(source) or "weights"
    when = "" if source.step is None else f", from step {source.step:,}"
    when = ", without the adapters" if arguments.base else when
    say(f"Wrote {arguments.out}, with {size(written)} of {what}{when}.")
    return 0
