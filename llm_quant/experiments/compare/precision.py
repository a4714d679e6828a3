"""All that a run rounds, read from its metadata: in words, and as a rank from the plainest."""

import itertools
import json
import re
from dataclasses import dataclass
from typing import Any

from llm_quant.config.effects import condition_settings, identity_settings
from llm_quant.runs.folder import section
from llm_quant.runs.identity import BRANCH, HISTORY
from llm_quant.runs.metadata import Metadata, Part, all_phases
from llm_quant.runs.revisions import COMPILING_REVISION, OPTIMIZER_REVISION

_DTYPES = ("fp32", "bf16/fp32", "fp16/fp32", "bf16", "fp16")  # the most precise first
_FEW_BITS = {
    **dict.fromkeys(("ternary", "tq2_0"), 2),
    **dict.fromkeys(("e2m1", "fp4", "int4", "4-bit", "q4_0", "iq4_nl", "w4a16"), 4),
    "q5_0": 5,
    **dict.fromkeys(("e2m3", "e3m2"), 6),
}
_WORDED_APART = (
    "quantization",
    "quantization_schedule",
    "SAVED_ACTIVATIONS",
    "STORED_WEIGHTS",
    "WEIGHT_UPDATE",
    "TF32",
    "communication",
)
_WHOLE = 0.995  # of a component's parameters; the rest may be vectors, which take no recipe


@dataclass(frozen=True, order=True)
class Roundings:
    """How much a run rounds, ordered from the plainest. Any recipe or lossy setting outweighs every dtype."""

    bits_saved: int = 0  # of 32, by the narrowest recipe or lossy setting
    count: int = 0  # of those
    dtypes: int = 0  # an index of `_DTYPES`
    has_tf32: bool = False
    rounds_updates: bool = False  # for want of fp32 master weights


PLAIN_FP32, UNKNOWN_ROUNDINGS = Roundings(), Roundings(bits_saved=32)


def describe(metadata: Metadata, settings: dict[str, Any]) -> str:
    """Return a text such as `int8 on bf16, then bf16 after step 80, with 8-bit moments`."""
    alike = itertools.groupby(all_phases(metadata), lambda phase: _of_phase(phase["precision"]))
    starts = [(text, next(phases)["first_step"]) for text, phases in alike]
    text = ", then ".join(text if step == 1 else f"{text} after step {step - 1:,}" for text, step in starts)
    others = [*(["TF32"] if settings.get("TF32") else []), *lossy_settings(settings)]
    return f"{text}, with {' and '.join(others)}" if others else text


def roundings_of(metadata: Metadata, settings: dict[str, Any]) -> Roundings:
    parts = [part for phase in all_phases(metadata) for part in phase["precision"]]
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
    """Name what a run rounds beside its dtypes and recipes, also in its earlier steps and in its trunk."""
    found = []
    if stored := settings.get("STORED_WEIGHTS"):
        found.append(f"weights stored in {_format_name(stored)}")
    if bits := _moment_bits(settings):
        found.append(f"{bits}-bit moments")
    if saved := settings.get("SAVED_ACTIVATIONS"):
        found.append(f"activations saved in {_format_name(saved)}")
    sent = settings.get("layout.communication") or settings.get("communication") or {}
    found += [f"{kind} sent in {_format_name(each)}" for kind, each in sent.items()]
    if settings.get("WEIGHT_UPDATE") == "nearest" and _has_16_bit_weights(settings):
        found.append("updates rounded to nearest")
    for each in (*identity_settings(), *condition_settings()):
        is_set = settings.get(each.key) not in (None, each.effect.before)
        if is_set and each.effect.changes == "precision" and each.key not in _WORDED_APART:
            found.append(f"{each.key}={settings[each.key]}")
    earlier = [(segment, segment["last_step"]) for segment in settings.get(HISTORY) or ()]
    if branch := section(settings, BRANCH):
        earlier.append((branch["before"], branch["step"]))
    return found + [f"{each} until step {step:,}" for then, step in earlier for each in lossy_settings(then)]


def _moment_bits(settings: dict[str, Any]) -> int | None:
    """Return the width of packed moments. Other libraries give it in names such as `Lion8bit`."""
    if settings.get("optimizer.four_bit") or settings.get("optimizer.eight_bit"):
        return 4 if settings.get("optimizer.four_bit") else 8
    named = re.search(r"(?<!\d)(\d)bit|fp(8)", str(settings.get("optimizer.type")).lower())
    return int(named[1] or named[2]) if named else None


def has_outdated_optimizer(settings: dict[str, Any]) -> bool:
    """Return whether it trained with Muon or our low-bit Adam, before those were corrected."""
    kind = settings.get("optimizer.type")
    was_corrected = kind == "Muon" or (kind == "Adam" and bool(_moment_bits(settings)))
    return was_corrected and OPTIMIZER_REVISION not in settings


def has_lost_gradients(settings: dict[str, Any]) -> bool:
    """Return whether any of its steps, or of its trunk's, gave a recipe's layers zero gradients."""
    return any(COMPILING_REVISION in each for each in (settings, *settings[HISTORY]))


def _has_16_bit_weights(settings: dict[str, Any]) -> bool:
    """Return whether any weights may be 16-bit. A trunk names no dtype unless the branch changed it."""
    return {value for key, value in settings.items() if key.endswith("_dtype")} != {"fp32"}


def _format_name(stored: Any) -> str:
    """Return the name of a format, given that name, or a quantizer or a format as JSON."""
    return _format_name(stored.get("format") or stored["name"]) if isinstance(stored, dict) else str(stored)


def recipe_share(metadata: Metadata) -> float | None:
    """Return the share of the decoder's parameters under a recipe, in the phase where that is largest."""
    shares = (
        _share([part for part in phase["precision"] if part["recipe"]], "decoder", phase["precision"])
        for phase in all_phases(metadata)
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


def _of_phase(parts: list[Part]) -> str:
    """Return a text such as `fp32`, `int8 on bf16` or `nvfp4 (8% of the decoder) on bf16`."""
    recipes = dict.fromkeys(part["recipe"] for part in parts if part["recipe"])
    placed = "/".join(recipe + _place(recipe, parts) for recipe in recipes)
    return f"{placed} on {_stored(parts)}" if recipes else _stored(parts)


def _place(recipe: str, parts: list[Part]) -> str:
    """Say in brackets where a recipe applies, or nothing if that is the whole decoder."""
    own = [part for part in parts if part["recipe"] == recipe]
    shares = {part["component"]: _share(own, part["component"], parts) for part in own}
    places = (name if share == 1 else f"{percent(share)} of the {name}" for name, share in shares.items())
    return "" if shares == {"decoder": 1} else f" ({', '.join(places)})"
