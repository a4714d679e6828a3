"""Runs of several sizes or lengths: each variant is judged against the baseline of its own."""

from llm_quant.experiments.compare.variants import Variant, changed, grouped

_OF_PRECISION = (
    "quantization",
    "SAVED_ACTIVATIONS",
    "WEIGHT_UPDATE",
    "TF32",
    "optimizer.type",
    "layout.communication",
    "DATA",  # and these would make it another experiment
    "TOKENIZER",
)


def scale_of(variant: Variant) -> tuple[float, float]:
    """Parameters and tokens, or 0 for what is unknown."""
    return variant.example.params or 0, variant.example.tokens or 0


def pair_by_scale(variants: list[Variant], chosen: Variant) -> dict[str, Variant]:
    """Each one's baseline, by label. It is `chosen` where nothing of its scale has that one's precision."""
    baselines = dict.fromkeys((each.label for each in variants), chosen)
    for scale, group in grouped(variants, scale_of).items():
        alike = [each for each in group if _has_precision_of(each, chosen)]
        if alike and len(group) > 1 and all(scale) and scale != scale_of(chosen):
            own = min(alike, key=lambda each: (len(changed(each.settings, chosen.settings)), each.label))
            baselines |= dict.fromkeys((each.label for each in group), own)
    return baselines


def _has_precision_of(variant: Variant, other: Variant) -> bool:
    keys = changed(variant.settings, other.settings)
    differs = any(key.startswith(_OF_PRECISION) or key.endswith("_dtype") for key in keys)
    return bool(variant.settings and other.settings) and not differs
