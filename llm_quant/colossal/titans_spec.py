"""titans' GPT behind the model protocol: as a config's own model, and as the layers of 2D, 2.5D and 3D."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from titans.model.gpt import GPT

from llm_quant.colossal.titans_layers import TitansLoss, TitansWeights
from llm_quant.colossal.world import reseed
from llm_quant.errors import InputError
from llm_quant.models.choose import Chosen, type_name
from llm_quant.models.gpt.sizes import SIZES
from llm_quant.models.gpt.spec import ACTIVATIONS, EXTENSIONS, GPTSpec
from llm_quant.models.protocol import COMPONENT_DTYPES, Feature, Footprint, Spec, WeightSource

logger = logging.getLogger(__name__)

_MODELS = {"GPT": {}, **SIZES}
_NOT_TAKEN = (Feature.PIPELINE, Feature.CUT_RECIPES, Feature.CUT_LOSS, Feature.ZERO_3)


@dataclass(frozen=True)
class TitansSpec(GPTSpec):
    named: str | None = None  # titans' own model, with its first weights. Else it has those of ours
    grid: str | None = None  # the tensor mode, if that is what needs these layers

    cuts_itself = True
    takes_mup = False

    @property
    def family(self) -> str:  # type: ignore[override]
        return "titans' GPT" if self.named else super().family

    @property
    def footprint(self) -> Footprint:  # type: ignore[override]
        return Footprint(
            "unfused", self.dropout, self.attention_dropout, holds_logits=True, widens_norms=False
        )

    def build(self) -> Any:
        """titans' GPT, sharded as the launch's tensor mode says."""
        theirs = {k: v for k, v in self.arguments.items() if k not in COMPONENT_DTYPES + EXTENSIONS}
        if isinstance(self.activation, str):
            theirs["activation"] = ACTIVATIONS[self.activation]
        return GPT(**{**theirs, "fuse_scale_mask_softmax": False}, dtype=self.decoder_dtype)

    def first_weights(self, built: Any, seed: int) -> WeightSource:
        if not self.named:
            return super().first_weights(self.skeleton(), seed)
        reseed(seed)  # to the stream that a model is built from, which all ranks share
        return TitansWeights(self.shapes(), torch.initial_seed())

    def criterion(self) -> Callable:
        return TitansLoss()

    def refusal(self, features: Collection[Feature]) -> str | None:
        lacking = [each.value for each in _NOT_TAKEN if each in features]
        if len(self.dtypes) > 1:
            lacking.append("more than one dtype")
        lacking += [f"model.{key}" for key in self.extensions if key != "init_std" or self.named]
        return self._lacks(lacking[0]) if lacking else None

    def why_not_packed(self) -> str:
        return self._lacks("chats")

    def _lacks(self, feature: str) -> str:
        what = f"titans' own {self.named}" if self.named else f'tensor mode "{self.grid}"'
        instead = [f"model.type = {_our_twin(self.named)}"] if self.named else []
        if self.grid:
            instead.append('tensor mode "1d"')
        return f"The layers of {what} do not take {feature}. Use {' with '.join(instead)}, which does."

    def why_not_compiled(self, device_type: str) -> str:
        return "titans' layers do not compile"

    def notices(self, start: Spec | None) -> list[str]:
        notices = []
        if self.fuse_scale_mask_softmax:
            notices.append(
                "model.fuse_scale_mask_softmax is not used: ColossalAI no longer ships that kernel."
            )
        if self.named and start is None:
            notices.append(
                f"{self.named} is titans' own model. Its embeddings start as N(0, 1), so the first loss is "
                "far above that of guessing."
            )
        return notices


def choose_titans_model(model_type: Any, arguments: dict[str, Any], has_pipeline: bool) -> Chosen | None:
    """The titans model that a config names; None if it names another."""
    name = type_name(model_type)
    if name not in _MODELS or not (
        isinstance(model_type, str) or model_type.__module__.startswith("titans.")
    ):
        return None
    spec = GPTSpec.from_arguments(**{**_MODELS[name], **arguments})
    if has_pipeline:
        logger.warning(
            f"titans' own {name} takes no pipeline, so it runs as {_our_twin(name)}: the same "
            "architecture, which starts from GPT-2's initial weights and not from titans'."
        )
        return Chosen(_our_twin(name), spec, stands_in=True)
    if len(spec.dtypes) > 1:
        raise InputError(
            f"model.type = {name} is titans' own model, which has one dtype. Give it only `dtype`, "
            f"or use {_our_twin(name)}, which takes one per component."
        )
    return Chosen(name, TitansSpec(**spec.arguments, named=name))


def in_tensor_mode(spec: Spec, mode: str | None) -> Spec:
    """The model as it runs in that mode. Only titans' layers have those beyond 1D."""
    if mode in (None, "1d") or not isinstance(spec, GPTSpec):
        return spec
    return replace(TitansSpec(**vars(spec)), grid=mode)


def _our_twin(name: str) -> str:
    return f"quant_{name}" if name in SIZES else "QuantGPT"
