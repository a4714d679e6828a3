"""The shape and dtypes of a GPT, checked, with its parameter and FLOP counts."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
import torch.nn.functional as F

from llm_quant.errors import InputError, did_you_mean
from llm_quant.models import limits
from llm_quant.models.protocol import COMPONENT_DTYPES, Footprint, Model, Spec
from llm_quant.precision.formats.dtypes import dtype_name, parse_dtype

Activation = Callable[[torch.Tensor], torch.Tensor]
ACTIVATIONS: dict[str, Activation] = {
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),  # what OpenAI's weights were trained with
    "relu": F.relu,
    "silu": F.silu,
}
MUP_RULES = ("init", "lr", "attention", "output")
MUP_MULTIPLIERS = ("mup_embedding_multiplier", "mup_attention_multiplier", "mup_output_multiplier")
MUP_ARGUMENTS = ("mup_base_width", *MUP_MULTIPLIERS, "mup_without")
NEOX_ARGUMENTS = ("rotary_pct", "rotary_base", "parallel_residual", "tie_embeddings")
EXTENSIONS = (*NEOX_ARGUMENTS, "init_std", *MUP_ARGUMENTS)  # what titans' GPT does not take


@dataclass(frozen=True)
class GPTSpec(Spec):
    """titans' arguments and defaults, and a dtype per component, which defaults to `dtype` and so to fp32.

    The rest are GPT-NeoX's options (docs/configs.md) and μP (docs/mup.md).
    """

    vocab_size: int = 50304
    max_position_embeddings: int = 1024
    hidden_size: int = 768
    num_heads: int = 12
    depth: int = 12
    mlp_ratio: float = 4.0
    dropout: float = 0.1
    embedding_dropout: float = 0.1
    attention_dropout: float = 0.1
    layernorm_epsilon: float = 1e-5
    activation: str | Activation = "gelu"
    padding_idx: int | None = None
    bias: bool = True
    apply_post_layernorm: bool = False
    fuse_scale_mask_softmax: bool = False  # our attention is fused either way
    checkpoint: bool = False
    activation_offload: bool = False
    embed_dtype: torch.dtype = torch.float32
    decoder_dtype: torch.dtype = torch.float32
    layernorm_dtype: torch.dtype = torch.float32
    head_dtype: torch.dtype = torch.float32
    rotary_pct: float = 0.0  # of each head; above 0, there are no learned positions
    rotary_base: float = 10000.0
    parallel_residual: bool = False
    tie_embeddings: bool = True
    init_std: float = 0.02
    mup_base_width: int | None = None
    mup_embedding_multiplier: float = 1.0
    mup_attention_multiplier: float = 8.0  # over the head size: the standard scale for heads of 64
    mup_output_multiplier: float = 1.0
    mup_without: str | None = None  # a rule to leave out, to see the coordinate check catch it

    # With other values of the last ones, the same weights compute something else.
    fixed_by_weights = (*Spec.fixed_by_weights, "bias", *NEOX_ARGUMENTS, *MUP_ARGUMENTS)

    @classmethod
    def from_arguments(cls, **arguments: Any) -> "GPTSpec":
        known = [field.name for field in fields(cls)] + ["dtype"]
        for key in arguments.keys() - known:
            hint = did_you_mean(key, known) or f" It takes {', '.join(known)}."
            raise InputError(f"model.{key} is not an argument of the model.{hint}")
        default = parse_dtype(arguments.pop("dtype", None) or torch.float32, "model.dtype")
        for key in COMPONENT_DTYPES:
            arguments[key] = parse_dtype(arguments.get(key) or default, f"model.{key}")
        for name, function in ACTIVATIONS.items():
            if arguments.get("activation") is function:
                arguments["activation"] = name
        return cls(**arguments)

    def __post_init__(self) -> None:
        for key in ("vocab_size", "max_position_embeddings", "hidden_size", "num_heads", "depth"):
            self._require(key, lambda value: type(value) is int and value > 0, "a positive whole number")
        for key in ("dropout", "embedding_dropout", "attention_dropout"):
            self._require(key, lambda value: _is_number(value) and 0 <= value < 1, "at least 0 and below 1")
        for key in ("mlp_ratio", "layernorm_epsilon", "rotary_base", "init_std", *MUP_MULTIPLIERS):
            self._require(key, lambda value: _is_number(value) and 0 < value < math.inf, "a positive number")
        self._check_limits()
        self._require("mlp_ratio", lambda _: self.mlp_size > 0, "at least 1 / model.hidden_size")
        for field in fields(self):
            if field.type is bool:
                self._require(field.name, lambda value: value in (True, False), "True or False")
        self._require(
            "padding_idx",
            lambda value: value is None or (type(value) is int and 0 <= value < self.vocab_size),
            "a token id",
        )
        self._require(
            "activation",
            lambda value: callable(value) or value in tuple(ACTIVATIONS),
            f"a function or one of {', '.join(ACTIVATIONS)}",
        )
        if self.hidden_size % self.num_heads:
            divisors = [heads for heads in range(1, self.hidden_size + 1) if self.hidden_size % heads == 0]
            nearest = min(divisors, key=lambda heads: abs(heads - self.num_heads))
            raise InputError(
                f"model.num_heads = {self.num_heads} does not divide model.hidden_size = {self.hidden_size}. "
                f"The nearest that does is {nearest}."
            )
        if self.activation_offload and not self.checkpoint:
            raise InputError(
                "model.activation_offload moves checkpointed activations: set model.checkpoint too."
            )
        self._check_extensions()

    def _check_limits(self) -> None:
        limits.check_size("depth", self.depth, limits.MOST_LAYERS)
        limits.check_size("hidden_size", self.hidden_size, limits.MOST_WIDTH)
        limits.check_size("num_heads", self.num_heads, limits.MOST_WIDTH)
        limits.check_size("mlp_ratio", self.mlp_ratio, limits.MOST_MLP_WIDTH // self.hidden_size)
        limits.check_size("vocab_size", self.vocab_size, limits.MOST_TOKEN_IDS)
        if not self.rotary_pct:  # or there is no table of them
            limits.check_size("max_position_embeddings", self.max_position_embeddings, limits.MOST_POSITIONS)

    def _check_extensions(self) -> None:
        self._require("rotary_pct", lambda value: _is_number(value) and 0 <= value <= 1, "from 0 to 1")
        self._require(
            "rotary_pct",
            lambda value: not value or 0 < self.rotary_size + self.rotary_size % 2 <= self.head_size,
            f"a share that gives whole pairs of a head's {self.head_size} dimensions",
        )
        self._require(
            "mup_base_width",
            lambda value: value is None or (type(value) is int and value > 0),
            "the model.hidden_size at which the rates were tuned",
        )
        self._require("mup_without", lambda value: value in (None, *MUP_RULES), f"one of {MUP_RULES}")
        needs = {"rotary_base": "rotary_pct", **dict.fromkeys(MUP_ARGUMENTS, "mup_base_width")}
        for key in self.extensions:
            if key in needs and not getattr(self, needs[key]):
                raise InputError(f"model.{key} has no effect without model.{needs[key]}. Set that too.")
        if self.parallel_residual and self.apply_post_layernorm:
            raise InputError("model.parallel_residual and model.apply_post_layernorm exclude each other.")

    def _require(self, key: str, holds: Callable[[Any], bool], expected: str) -> None:
        if not holds(getattr(self, key)):
            raise InputError(f"model.{key} = {getattr(self, key)!r}: it must be {expected}.")

    def to_arguments(self) -> dict[str, Any]:
        """A function of the user's own is only named."""
        # Without unused extensions, so that runs from before an extension existed still count as the same.
        arguments = {key: value for key, value in self.arguments.items() if key not in EXTENSIONS}
        arguments.update(self.extensions)
        arguments.update({key: dtype_name(arguments[key]) for key in COMPONENT_DTYPES})
        if callable(self.activation):
            arguments["activation"] = f"custom {getattr(self.activation, '__name__', 'function')}"
        return arguments

    @property
    def extensions(self) -> dict[str, Any]:
        """The arguments beyond titans' that are not at their defaults."""
        return {key: getattr(self, key) for key in EXTENSIONS if getattr(self, key) != getattr(GPTSpec, key)}

    @property
    def arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(GPTSpec)}

    def inherited_arguments(self) -> dict[str, Any]:
        keys = ("activation", "layernorm_epsilon", "apply_post_layernorm", *NEOX_ARGUMENTS, *MUP_ARGUMENTS)
        return {key: getattr(self, key) for key in keys}

    def untied(self) -> "GPTSpec":
        return replace(self, tie_embeddings=False)

    def skeleton(self) -> Model:
        from llm_quant.models.gpt.model import QuantGPT  # which imports this module

        with torch.device("meta"):
            return QuantGPT(**self.arguments)

    @property
    def family(self) -> str:
        return "QuantGPT"

    @property
    def takes_mup(self) -> bool:
        return True

    @property
    def footprint(self) -> Footprint:
        return Footprint(
            "chunked",
            self.dropout,
            self.attention_dropout,
            redraws_dropout=True,
            recomputes_when_compiled=True,
        )

    @property
    def mlp_size(self) -> int:
        return int(self.hidden_size * self.mlp_ratio)

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rotary_pct)

    @property
    def lookup_params(self) -> int:
        """Those that no matmul reads: learned positions, and an embedding that is not also the head."""
        positions = 0 if self.rotary_pct else self.max_position_embeddings
        return (positions + (0 if self.tie_embeddings else self.vocab_size)) * self.hidden_size

    @property
    def params(self) -> int:
        hidden = self.hidden_size
        matrices = 4 * hidden * hidden + 2 * hidden * self.mlp_size
        biases = hidden + (4 * hidden + self.mlp_size) * self.bias  # attention's output always has one
        block = matrices + biases + 4 * hidden
        return self.lookup_params + (self.vocab_size + 2) * hidden + self.depth * block

    def attention_flops(self, seq_length: int) -> int:
        return 12 * self.depth * self.hidden_size * seq_length

    def flops_per_token(self, seq_length: int) -> int:
        return 6 * (self.params - self.lookup_params) + self.attention_flops(seq_length)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
