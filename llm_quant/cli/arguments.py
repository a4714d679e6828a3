"""Arguments that several commands take."""

import argparse
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llm_quant.errors import InputError

MODEL_HELP = "a run folder, one of its checkpoints, a Hugging Face model folder or a hub name"

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def at_least(least: float) -> Callable[[str], Any]:
    """An argparse type for finite numbers from `least` up, of the same type as `least`."""

    def parse(text: str) -> Any:
        try:
            if least <= (value := type(least)(text)) < math.inf:
                return value
        except ValueError:
            pass
        noun = "a whole number" if isinstance(least, int) else "a number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {noun} of at least {least:g}")

    return parse


def add_number(
    parser: argparse.ArgumentParser, flag: str, text: str, default: float | None = None, *, least: float = 1
) -> None:
    """Add a numeric `flag`, written as in the usage: "--steps N". A float as `least` allows fractions."""
    name, metavar = flag.split()
    text += "" if default is None else f" (default: {default})"
    parser.add_argument(name, type=at_least(least), default=default, metavar=metavar, help=text)


def add_window(parser: argparse.ArgumentParser) -> None:
    add_number(parser, "--window N", "tokens in a window (default: the length it was trained on)", least=2)


def chosen_window(arguments: argparse.Namespace, source: Any) -> int:
    """Return `--window`, or else the length that `source`, a `Pretrained`, was trained on."""
    if (window := arguments.window or source.window) > (positions := source.spec.max_position_embeddings):
        raise InputError(f"--window {window}: the model has only {positions} positions.")
    return window


def spellings(name: str) -> list[str]:
    """Both spellings of a flag: ColossalAI's have underscores, and ours have hyphens."""
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))


def add_config(parser: argparse.ArgumentParser, has_demo: bool = False) -> None:
    text = "a Python config file (default: the demo)" if has_demo else "a Python config file"
    parser.add_argument("--config", type=Path, required=not has_demo, metavar="FILE", help=text)
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        type=_override,
        dest="overrides",
        metavar="KEY=VALUE",
        help="override a setting, such as MAX_STEPS=100 or model.depth=4; may be repeated",
    )


def _override(text: str) -> str:
    """Expand `$NAME`, by which a sweep hands over a secret KEY=VALUE: any user can read a command line."""
    if not re.fullmatch(r"\$\w+", text):
        return text
    if text[1:] not in os.environ:
        raise argparse.ArgumentTypeError(f"the environment variable {text[1:]} is not set")
    return os.environ[text[1:]]


def add_quantization(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--quantization",
        action="append",
        default=[],
        metavar="[PART=]RECIPE",
        help=f"{purpose}: int8 for the decoder, head=int8 for a component or pattern, or with options, as in "
        "'w4a16(group_size=64)'; may be repeated",
    )


def add_world_size(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument("--world-size", "--world_size", type=at_least(1), metavar="N", help=text)


def add_memory(parser: argparse.ArgumentParser) -> None:
    text = "a cap on each rank's peak, such as 30GiB (default: what the device has room for)"
    parser.add_argument("--memory", type=_memory_size, metavar="SIZE", help=text)


def _memory_size(text: str) -> int:
    """Parse an amount of memory. Units are powers of 1024, as in SLURM and nvidia-smi."""
    found = re.fullmatch(r"(\d{1,18}(?:\.\d*)?)\s*(?:([kmgt])i?)?b?", text.strip().lower())
    count = int(float(found[1]) * _UNITS[found[2] or ""]) if found else 0
    if count < 2**20:
        raise argparse.ArgumentTypeError(f"{text!r} is not an amount of memory, such as 40GiB or 1500MiB")
    return count
