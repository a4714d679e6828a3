"""Runs of several sizes or lengths: each variant is judged against the baseline of its own."""

from llm_quant.config.effects import effect_of
from llm_quant.experiments.compare.variants import FINGERPRINTS, Variant, changed, grouped


def scale_of(variant: Variant) -> tuple[float, float]:
    """Return the numbers of parameters and of tokens, with 0 for what is unknown."""
    return variant.example.params or 0, variant.example.tokens or 0


def baselines_by_scale(variants: list[Variant], chosen: Variant) -> dict[tuple[float, float], Variant]:
    """Return each scale's variant with `chosen`'s precision, if that pairs two at another scale."""
    groups = grouped((each for each in variants if all(scale_of(each))), scale_of)
    baselines = {
        scale: min(alike, key=lambda each: (len(changed(each.settings, chosen.settings)), each.label))
        for scale, group in groups.items()
        if (alike := [each for each in group if _has_precision_of(each, chosen)])
    }
    is_ladder = any(len(groups[scale]) > 1 for scale in baselines if scale != scale_of(chosen))
    return baselines | {scale_of(chosen): chosen} if is_ladder and all(scale_of(chosen)) else {}


def _has_precision_of(variant: Variant, other: Variant) -> bool:
    """Return whether both round alike, and on the same tokens, or they would be two experiments."""
    keys = changed(variant.settings, other.settings)
    differs = any(effect_of(key).changes == "precision" or key in FINGERPRINTS for key in keys)
    return bool(variant.settings and other.settings) and not differs
