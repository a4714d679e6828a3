"""The settings and dtypes of a transformers model, checked."""

# The sizes that are fields of other specs are properties here.
# mypy: disable-error-code="override"
import functools
import logging
import os
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from llm_quant.errors import InputError
from llm_quant.models.protocol import COMPONENT_DTYPES, Feature, Footprint, Model, Spec
from llm_quant.models.transformers.anatomy import Anatomy, anatomy_of
from llm_quant.models.transformers.config import Settings, read_settings
from llm_quant.precision.formats.dtypes import dtype_name, is_native, parse_dtype

logger = logging.getLogger(__name__)

_ATTENTIONS = ("sdpa", "eager")
_UNLIMITED = 2**31


@dataclass(frozen=True)
class TransformersSpec(Spec):
    config: Settings
    attn_implementation: str | None = None
    checkpoint: bool = False
    embed_dtype: torch.dtype = torch.float32
    decoder_dtype: torch.dtype = torch.float32
    layernorm_dtype: torch.dtype = torch.float32
    head_dtype: torch.dtype = torch.float32

    activation_offload = False
    mup_base_width = None
    comes_with_tokenizer = True

    @classmethod
    def from_arguments(
        cls, config: Settings | str | os.PathLike | Any = None, dtype: Any = None, **arguments: Any
    ) -> "TransformersSpec":
        """Arguments that are not fields replace settings of `config`."""
        own = {field.name: arguments.pop(field.name) for field in fields(cls) if field.name in arguments}
        default = parse_dtype(dtype or torch.float32, "model.dtype")
        for key in COMPONENT_DTYPES:
            own[key] = parse_dtype(own.get(key) or default, f"model.{key}")
        return cls(read_settings(config, arguments), **own)

    def __post_init__(self) -> None:
        if self.checkpoint not in (True, False):
            raise InputError(f"model.checkpoint = {self.checkpoint!r}: it must be True or False.")
        if self.attn_implementation not in (None, *_ATTENTIONS):
            raise InputError(
                f"model.attn_implementation = {self.attn_implementation!r}: "
                f"it must be one of {', '.join(_ATTENTIONS)}."
            )
        if self.attn_implementation == "sdpa" and self.config.get("attn_logit_softcapping"):
            raise InputError(
                'model.attn_implementation = "sdpa" would ignore attn_logit_softcapping. Unset it.'
            )
        if self._setting("output_router_logits") and self._setting("router_aux_loss_coef") is None:
            raise InputError("This model's load-balancing loss is not supported. Unset output_router_logits.")

    def to_arguments(self) -> dict[str, Any]:
        """With the sizes that reports show."""
        dtypes = {key: dtype_name(getattr(self, key)) for key in COMPONENT_DTYPES}
        sizes = {key: getattr(self, key) for key in ("hidden_size", "depth", "num_heads", "vocab_size")}
        return {**sizes, **{field.name: getattr(self, field.name) for field in fields(self)}, **dtypes}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "TransformersSpec":
        dtypes: dict[str, Any] = {key: parse_dtype(stored[key], key) for key in COMPONENT_DTYPES}
        return cls(**{field.name: stored[field.name] for field in fields(cls)} | dtypes)

    def saved_config(self) -> Settings:
        """As a config.json holds it."""
        return {**self.config, "architectures": [self.anatomy.architecture]}

    def inherited_arguments(self) -> dict[str, Any]:
        return {"config": self.saved_config()}

    def untied(self) -> "TransformersSpec":
        return replace(self, config={**self.config, "tie_word_embeddings": False})

    def skeleton(self) -> Model:
        from llm_quant.models.transformers.model import TransformersLM  # which imports this module

        with torch.device("meta"):
            return TransformersLM(self)

    def check_builds(self) -> None:
        self.skeleton()

    def refusal(self, features: Collection[Feature]) -> str | None:
        if Feature.TENSOR in features or Feature.PIPELINE in features:
            return (
                f"Tensor and pipeline parallelism take QuantGPT, and not transformers' {self.family}. "
                "Remove `parallel`; to spread the weights over the ranks, set zero = dict(stage=3)."
            )
        if Feature.ZERO in features and self.skips_layers:
            return (
                f"A step of this {self.family} may leave layers out (layerdrop, idle experts or "
                "cross-attention), and ZeRO would wait for their gradients. Remove `zero`."
            )
        return None

    def why_not_compiled(self, device_type: str) -> str | None:
        if all(is_native(dtype, device_type) for dtype in self.dtypes):
            return None
        return "transformers' layers do not compile in a dtype that this device only emulates"

    def compare_with_start(self, source: str, start: "TransformersSpec") -> None:
        if start.family != self.family:
            raise InputError(
                f"{source} is a {start.family}, and model.config a {self.family}. "
                "Unset model.config, and it comes with the weights."
            )
        changed = [key for key, value in self.config.items() if start.config.get(key, value) != value]
        if changed:
            changes = ", ".join(f"{key} {start.config[key]} → {self.config[key]}" for key in changed)
            logger.warning(f"The model differs from {source} in {changes}.")

    def notices(self, start: Spec | None) -> list[str]:
        if not self.anatomy.holds_logits:
            return []
        return [
            f"{self.family} adds a bias to its logits, or scales or caps them, so the loss holds a whole "
            "batch's logits. That takes more memory."
        ]

    @property
    def anatomy(self) -> Anatomy:
        return anatomy_of(self.config, self.attn_implementation)

    def _setting(self, *names: str) -> Any:
        """Each family has its own name for most things."""
        values = (getattr(self.anatomy.config, name, None) for name in names)
        return next((value for value in values if isinstance(value, int | float)), None)

    @property
    def family(self) -> str:
        return self.anatomy.architecture

    @property
    def skips_layers(self) -> bool:
        return self.anatomy.skips_layers

    @functools.cached_property
    def vocab_size(self) -> int:
        return self.anatomy.vocab_size

    @functools.cached_property
    def max_position_embeddings(self) -> int:
        return self._setting("max_position_embeddings", "max_seq_len") or _UNLIMITED

    @functools.cached_property
    def hidden_size(self) -> int:
        return self._setting("hidden_size", "d_model")

    @functools.cached_property
    def depth(self) -> int:
        return self.anatomy.depth

    @functools.cached_property
    def num_heads(self) -> int:
        """0 for a model without attention."""
        return self._setting("decoder_attention_heads", "num_attention_heads") or 0

    @property
    def mlp_size(self) -> int:
        names = ("intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size", "decoder_ffn_dim")
        return self._setting(*names) or 4 * self.hidden_size

    @property
    def footprint(self) -> Footprint:
        return Footprint(
            "eager" if self.attn_implementation == "eager" else "sdpa",
            max(self._setting(name) or 0.0 for name in ("dropout", "resid_pdrop", "hidden_dropout")),
            max(self._setting(name) or 0.0 for name in ("attention_dropout", "attn_pdrop")),
            self.anatomy.holds_logits,
        )

    @property
    def params(self) -> int:
        return self.anatomy.params

    def attention_flops(self, seq_length: int) -> int:
        heads = self.num_heads
        width = heads * (self._setting("head_dim") or self.hidden_size // max(heads, 1))
        return 12 * self.depth * width * seq_length

    def flops_per_token(self, seq_length: int) -> int:
        """Of a mixture of experts, only those that a token is sent to."""
        return 6 * self.anatomy.multiplied + self.attention_flops(seq_length)
