"""The recipes that have a name, and changes to them. docs/recipes.md gives each one's source.

When a definition changes, raise its `version`: stored runs then keep the one that they began with.
"""

from dataclasses import fields, replace
from typing import Any

from llm_quant.errors import InputError, did_you_mean
from llm_quant.precision.formats.format import E2M1, E4M3, E5M2, INT4, INT8, TERNARY
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.formats.rotation import Hadamard
from llm_quant.precision.recipes.recipe import ROTATIONS, SECOND_USES, Recipe


def _alike(name: str, each: Quantizer, version: int = 1) -> Recipe:
    return Recipe(name, each, each, each, version=version)


def _fp8(name: str, history: int) -> Recipe:
    operands = Quantizer(E4M3, "tensor", history=history)
    return Recipe(name, operands, operands, replace(operands, format=E5M2))


def _mxfp4(name: str, scaling: str, rotation_size: int, **others: Any) -> Recipe:
    """Build an MXFP4 recipe. Its backward matmuls are unbiased: they never clip, and round stochastically."""
    forward, backward = Quantizer(E2M1, 32, scaling), Quantizer(E2M1, 32, "mx_unclipped", "stochastic")
    rotation = Hadamard(rotation_size, "random")
    return Recipe(
        name,
        weights=forward,
        activations=forward,
        gradients=backward,
        weights_for_grad_input=backward,
        activations_for_grad_weight=backward,
        grad_input_rotation=rotation,
        grad_weight_rotation=rotation,
        **others,
    )


def _nvfp4(name: str, scaling: str, version: int = 1) -> Recipe:
    """Build an NVFP4 recipe. Its square tiles give the forward matmul and dgrad the same weights."""
    return Recipe(
        name,
        weights=Quantizer(E2M1, (16, 16), scaling),
        activations=Quantizer(E2M1, 16, scaling),
        gradients=Quantizer(E2M1, 16, scaling, "stochastic"),
        grad_weight_rotation=Hadamard(16, "+++-+------+-+--"),
        version=version,
    )


RECIPES = {
    each.name: each
    for each in (
        _alike("int8", Quantizer(INT8, "row")),
        _fp8("fp8", history=0),
        _fp8("fp8_delayed", history=1024),
        _alike("fp8_rowwise", Quantizer(E4M3, "row", "pow2"), version=2),
        Recipe("fp8_blockwise", Quantizer(E4M3, (128, 128)), Quantizer(E4M3, 128), Quantizer(E4M3, 128)),
        _alike("mxfp8", Quantizer(E4M3, 32, "pow2"), version=2),
        _mxfp4("mxfp4", "mx", 64, version=2),
        _mxfp4("quartet", "mx_std", 32, forward_rotation=Hadamard(32), reuse_forward=True, mask_clipped=True),
        _nvfp4("nvfp4", "two_level", version=2),
        _nvfp4("nvfp4_4over6", "four_over_six"),
        Recipe("int8_qat", weights=Quantizer(INT8, "row")),
        Recipe("int4_qat", weights=Quantizer(INT4, 32)),
        Recipe("ternary", weights=Quantizer(TERNARY, "tensor", "absmean")),
        Recipe("bitnet", Quantizer(TERNARY, "tensor", "absmean", eps=1e-5), Quantizer(INT8, "row", eps=1e-5)),
    )
}

_FIELDS = [field.name for field in fields(Recipe) if field.name not in ("name", "version")]
_OF_EVERY_QUANTIZER = ("scaling", "rounding", "history")
_OPTIONS = [*_FIELDS, *_OF_EVERY_QUANTIZER, "rotation", "group_size"]


def recipe(name: str, **changes: Any) -> Recipe:
    """Return a built-in recipe with some fields changed.

    `scaling`, `rounding` and `history` change every quantizer, `rotation` every product, and `group_size`
    the block of the weights.
    """
    if not isinstance(name, str) or name.lower() not in RECIPES:
        hint = did_you_mean(str(name), RECIPES)
        raise InputError(f"There is no recipe {name!r}.{hint} The recipes are {', '.join(RECIPES)}.")
    base = RECIPES[name.lower()]
    for key in changes.keys() - _OPTIONS:
        raise InputError(f"A recipe has no option {key!r}.{did_you_mean(key, _OPTIONS)}")
    if not changes:
        return base
    label = f"{base.name}({', '.join(f'{key}={value}' for key, value in changes.items())})"
    given = {key: value for key, value in changes.items() if key in _FIELDS}
    settings = {**vars(base), **_implied(changes), **given, "name": label}
    if "group_size" in changes and settings["weights"] is None:
        raise InputError(f"Recipe {label!r} does not quantize weights, so it takes no group_size.")
    for key, each in settings.items():
        if isinstance(each, Quantizer):
            own = {option: changes[option] for option in _OF_EVERY_QUANTIZER if option in changes}
            if "group_size" in changes and key.startswith("weights"):
                own["block"] = changes["group_size"]
            settings[key] = replace(each, **own)
    return Recipe(**settings)


def _implied(changes: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that `changes` imply.

    A role's new quantizer serves both its uses. Without one for gradients, no backward option is left.
    """
    implied: dict[str, Any] = {key: "same" for key in SECOND_USES if key.partition("_")[0] in changes}
    if "gradients" in changes and changes["gradients"] is None:
        implied = dict.fromkeys(SECOND_USES, "same")
        implied.update(grad_input_rotation=None, grad_weight_rotation=None, mask_clipped=False)
    if "rotation" in changes:
        implied.update(dict.fromkeys(ROTATIONS, changes["rotation"]))
    return implied


def shown_name(chosen: Recipe) -> str:
    """Return a recipe's name, with its version if that name has a newer definition by now."""
    current = RECIPES.get(chosen.name.partition("(")[0], chosen)
    return f"{chosen.name} v{chosen.version}" if chosen.version < current.version else chosen.name
