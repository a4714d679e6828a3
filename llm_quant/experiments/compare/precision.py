"""All that a run rounds, read from its metadata: in words, and as a rank from the plainest."""

import itertools
import json
import re
from dataclasses import dataclass
from typing import Any

from llm_quant.runs.folder import Metadata, section
from llm_quant.runs.identity import BRANCH, HISTORY
from llm_quant.runs.stages import COMPILING_REVISION, OPTIMIZER_REVISION, stages_with_trunks

_DTYPES = ("fp32", "bf16/fp32", "fp16/fp32", "bf16", "fp16")  # the most precise first
_FEW_BITS = {"ternary": 2, "e2m1": 4, "fp4": 4, "int4": 4, "4-bit": 4, "e2m3": 6, "e3m2": 6}
_WHOLE = 0.995  # of a component's parameters; the rest may be vectors, which take no recipe

Part = dict[str, Any]


@dataclass(frozen=True, order=True)
class Roundings:
    """Orders runs from the plainest. Any recipe or other lossy setting outweighs every dtype."""

    bits_saved: int = 0  # of 32, by the narrowest recipe or lossy setting
    count: int = 0  # of those
    dtypes: int = 0  # an index of `_DTYPES`
    has_tf32: bool = False
    rounds_updates: bool = False  # for want of fp32 master weights


PLAIN_FP32, UNKNOWN_ROUNDINGS = Roundings(), Roundings(bits_saved=32)


def describe(metadata: Metadata, settings: dict[str, Any]) -> str:
    """Returns a text such as `int8 on bf16, then bf16 after step 80, with 8-bit moments`."""
    alike = itertools.groupby(stages_with_trunks(metadata), lambda stage: _of_stage(stage["precision"]))
    starts = [(text, next(stages)["first_step"]) for text, stages in alike]
    text = ", then ".join(text if step == 1 else f"{text} after step {step - 1:,}" for text, step in starts)
    others = [*(["TF32"] if settings.get("TF32") else []), *lossy_settings(settings)]
    return f"{text}, with {' and '.join(others)}" if others else text


def roundings_of(metadata: Metadata, settings: dict[str, Any]) -> Roundings:
    parts = [part for stage in stages_with_trunks(metadata) for part in stage["precision"]]
    lossy = [*{part["recipe"] for part in parts if part["recipe"]}, *lossy_settings(settings)]
    formats = json.dumps([lossy, settings.get("quantization"), settings.get("quantization_schedule")])
    bits = min((bits for name, bits in _FEW_BITS.items() if name in formats), default=8)
    stored = _stored(parts)
    return Roundings(
        bits_saved=32 - bits if lossy else 0,
        count=len(lossy),
        dtypes=_DTYPES.index(stored) if stored in _DTYPES else len(_DTYPES),
        has_tf32=bool(settings.get("TF32")),
        rounds_updates=any(part.get("update") == "stochastic" for part in parts),
    )


def lossy_settings(settings: dict[str, Any]) -> list[str]:
    """Names what a run rounds beside its dtypes and recipes, also in its earlier steps and in its trunk."""
    found = []
    if bits := _moment_bits(settings):
        found.append(f"{bits}-bit moments")
    if saved := settings.get("SAVED_ACTIVATIONS"):
        found.append(f"activations saved in {_format_name(saved)}")
    sent = settings.get("layout.communication") or settings.get("communication") or {}
    found += [f"{kind} sent in {_format_name(each)}" for kind, each in sent.items()]
    if settings.get("WEIGHT_UPDATE") == "nearest" and _has_16_bit_weights(settings):
        found.append("updates rounded to nearest")
    earlier = [(stage, stage["last_step"]) for stage in settings.get(HISTORY) or ()]
    if branch := section(settings, BRANCH):
        earlier.append((branch["before"], branch["step"]))
    return found + [f"{each} until step {step:,}" for then, step in earlier for each in lossy_settings(then)]


def _moment_bits(settings: dict[str, Any]) -> int | None:
    """Other libraries' optimizers say it in their names, as `Lion8bit` and `AdamWFp8` do."""
    if settings.get("optimizer.four_bit") or settings.get("optimizer.eight_bit"):
        return 4 if settings.get("optimizer.four_bit") else 8
    named = re.search(r"(?<!\d)(\d)bit|fp(8)", str(settings.get("optimizer.type")).lower())
    return int(named[1] or named[2]) if named else None


def has_outdated_optimizer(settings: dict[str, Any]) -> bool:
    """Returns whether it trained with Muon or our low-bit Adam, before those were corrected."""
    kind = settings.get("optimizer.type")
    was_corrected = kind == "Muon" or (kind == "Adam" and bool(_moment_bits(settings)))
    return was_corrected and OPTIMIZER_REVISION not in settings


def has_lost_gradients(settings: dict[str, Any]) -> bool:
    """Returns whether any of its steps, or of its trunk's, gave a recipe's layers zero gradients."""
    return any(COMPILING_REVISION in stage for stage in (settings, *settings[HISTORY]))


def _has_16_bit_weights(settings: dict[str, Any]) -> bool:
    """A trunk's settings name no dtype unless the branch changed it."""
    return {value for key, value in settings.items() if key.endswith("_dtype")} != {"fp32"}


def _format_name(stored: Any) -> str:
    """`stored` is a name, or a quantizer or a format that is spelt out."""
    return _format_name(stored.get("format") or stored["name"]) if isinstance(stored, dict) else str(stored)


def recipe_share(metadata: Metadata) -> float | None:
    """Returns the share of the decoder's parameters under a recipe, in the stage where that is largest."""
    shares = (
        _share([part for part in stage["precision"] if part["recipe"]], "decoder", stage["precision"])
        for stage in stages_with_trunks(metadata)
    )
    return max(shares) or None


def _share(chosen: list[Part], component: str, parts: list[Part]) -> float:
    own, every = ([each for each in group if each["component"] == component] for group in (chosen, parts))
    if not own or own == every:  # a tied head has no parameters to count
        return float(bool(own))
    share = sum(each["params"] for each in own) / max(sum(each["params"] for each in every), 1)
    return 1.0 if share >= _WHOLE else share


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else f"{100 * share:.1g}%"


def _stored(parts: list[Part]) -> str:
    return "/".join(sorted({part["stored"] for part in parts}))


def _of_stage(parts: list[Part]) -> str:
    """Returns a text such as `fp32`, `int8 on bf16` or `nvfp4 (8% of the decoder) on bf16`."""
    recipes = dict.fromkeys(part["recipe"] for part in parts if part["recipe"])
    placed = "/".join(recipe + _place(recipe, parts) for recipe in recipes)
    return f"{placed} on {_stored(parts)}" if recipes else _stored(parts)


def _place(recipe: str, parts: list[Part]) -> str:
    """A recipe's bare name stands for the whole decoder."""
    own = [part for part in parts if part["recipe"] == recipe]
    shares = {part["component"]: _share(own, part["component"], parts) for part in own}
    places = (name if share == 1 else f"{percent(share)} of the {name}" for name, share in shares.items())
    return "" if shares == {"decoder": 1} else f" ({', '.join(places)})"
