"""The `communication` setting: the format of each thing that ranks send each other."""

from dataclasses import dataclass, replace
from typing import Any

from llm_quant import values
from llm_quant.errors import InputError, did_you_mean
from llm_quant.precision.formats.codec import Codec
from llm_quant.precision.formats.format import E4M3, INT4, INT8
from llm_quant.precision.formats.quantizer import Quantizer
from llm_quant.precision.recipes.storage import to_json

KINDS = ("gradients", "weights", "activations")
# Stored runs hold these by name, so a changed one needs a new name.
_FORMATS = {"bf16": None, "fp8": E4M3, "int8": INT8, "int4": INT4}
_BLOCK, _LARGEST_BLOCK = 32, 4096


@dataclass(frozen=True)
class Communication:
    """The codec for each kind of message. None sends it in its own dtype."""

    gradients: Codec | None = None
    weights: Codec | None = None
    activations: Codec | None = None

    def names(self) -> dict[str, str]:
        """Return the name of each format that is set, by kind."""
        return {kind: _name(kind, codec) for kind in KINDS if (codec := getattr(self, kind))}

    def to_json(self) -> dict[str, Any]:
        return {
            kind: name if name in _FORMATS else to_json(getattr(self, kind).quantizer)
            for kind, name in self.names().items()
        }

    def __bool__(self) -> bool:
        return bool(self.names())

    def __str__(self) -> str:
        return ", ".join(f"{kind} in {name}" for kind, name in self.names().items())


def _built_in(kind: str, name: str) -> Codec:
    """Return a named codec. Gradients round without bias, so that errors cancel over ranks and steps."""
    if (number_format := _FORMATS[name]) is None:
        return Codec(None)
    quantizer = Quantizer(number_format, _BLOCK)
    return Codec(replace(quantizer, rounding="stochastic") if kind == "gradients" else quantizer)


def _name(kind: str, codec: Codec) -> str:
    return next((name for name in _FORMATS if _built_in(kind, name) == codec), str(codec.quantizer))


def parse_communication(key: str, value: Any) -> Communication:
    if isinstance(value, Communication):
        return value
    if isinstance(value, str):
        raise InputError(f"{key} = {value!r}: say what is sent so, as in dict(gradients={value!r}).")
    given = values.options(key, {} if value is None else value, KINDS)
    return Communication(**{kind: _parse(f"{key}.{kind}", kind, each) for kind, each in given.items()})


def _parse(key: str, kind: str, value: Any) -> Codec | None:
    if value is None:
        return None
    if isinstance(value, Quantizer):
        _check_quantizer(key, kind, value)
        return Codec(value)
    if not isinstance(value, str) or value not in _FORMATS:
        hint = did_you_mean(str(value), _FORMATS)
        raise InputError(f'{key} = {value!r}: use "bf16", "fp8", "int8", "int4", a Quantizer or None.{hint}')
    return _built_in(kind, value)


def _check_quantizer(key: str, kind: str, quantizer: Quantizer) -> None:
    if quantizer.scale_dtype is not None or quantizer.scaling == "signed_max":
        raise InputError(
            f"{key}: a message has positive scales in a format of its own, so its Quantizer takes no "
            'scale_dtype and no scaling="signed_max".'
        )
    spans_blocks = quantizer.block == "tensor" or isinstance(quantizer.block, tuple)
    if spans_blocks or quantizer.scale_format == "e4m3":
        raise InputError(
            f"{key} is cut up between the ranks, so no scale can span a tensor or a tile. Give the "
            f'Quantizer a block such as {_BLOCK}, and a scaling such as "absmax".'
        )
    if (quantizer.block_size or 0) > _LARGEST_BLOCK:
        raise InputError(f"{key} has blocks of {quantizer.block:,}: use at most {_LARGEST_BLOCK:,}.")
    if kind == "weights" and quantizer.rounding == "stochastic":
        raise InputError(f'{key} must come out the same in every gather. Use rounding="nearest".')
