"""The trained weights that a run starts from: `INIT_FROM` or `model.pretrained`."""

import logging
from pathlib import Path
from typing import Any

from llm_quant.checkpoints.pretrained import Pretrained, open_pretrained, shapes
from llm_quant.checkpoints.stored import list_checkpoints
from llm_quant.config import RunConfig
from llm_quant.errors import InputError
from llm_quant.models import GPTSpec
from llm_quant.models.gpt.spec import MUP_ARGUMENTS, NEOX_ARGUMENTS
from llm_quant.models.protocol import Spec
from llm_quant.models.transformers.spec import TransformersSpec
from llm_quant.runs.folder import RunFolder
from llm_quant.training.check.model import is_transformers

logger = logging.getLogger(__name__)

_SHAPE = ("hidden_size", "depth", "num_heads", "mlp_size")
_MEANING = (*NEOX_ARGUMENTS, *MUP_ARGUMENTS)  # with other values, the same weights compute something else


def open_start(config: RunConfig, out: Path | None) -> Pretrained | None:
    """A run that has a checkpoint no longer needs its source, which may since have been purged."""
    if config.init_from is None:
        return None
    key, as_ours = (
        "model.pretrained" if "pretrained" in config.model else "INIT_FROM",
        not is_transformers(config),
    )
    try:
        start = open_pretrained(config.init_from, key, as_ours=as_ours)
    except InputError:
        if out is None or not list_checkpoints(RunFolder(out).checkpoints):
            raise
        start = open_pretrained(str(out), "--out")
    if as_ours and not isinstance(start.spec, GPTSpec):
        raise InputError(
            f'{key} {start.name} is a transformers model. Set model = dict(type="TransformersLM").'
        )
    if not as_ours and isinstance(start.spec, GPTSpec):
        raise InputError(f"{key} {start.name} is a QuantGPT. Set model.type to that, or export it first.")
    return start


def inherited(start: Pretrained | None) -> dict[str, Any]:
    """The model's arguments that trained weights depend on, beyond their shapes."""
    if start is None:
        return {}
    if isinstance(start.spec, TransformersSpec):
        return {"config": start.spec.saved_config()}
    keys = ("activation", "layernorm_epsilon", "apply_post_layernorm", *_MEANING)
    return {key: getattr(start.spec, key) for key in keys}


def check_fits(start: Pretrained, spec: Spec) -> None:
    """A model that starts from these weights may have a larger vocabulary and fewer positions."""
    own = start.spec
    if isinstance(own, TransformersSpec) and isinstance(spec, TransformersSpec):
        _compare_configs(start.name, own, spec)
    keys = (*_SHAPE, "bias", *_MEANING) if isinstance(spec, GPTSpec) else _SHAPE
    needs = [f"{key} {getattr(own, key)}" for key in keys if getattr(own, key) != getattr(spec, key)]
    needs += [f"vocab_size at least {own.vocab_size}"] * (spec.vocab_size < own.vocab_size)
    has, wants = shapes(own), shapes(spec)
    resized = {(own.vocab_size, spec.vocab_size)}
    fewer = own.max_position_embeddings - spec.max_position_embeddings
    for name in {**has, **wants}:
        if needs:  # one is enough to name
            break
        if name not in has or name not in wants:
            needs.append(f"{'' if name in has else 'no '}{name}")
        elif has[name] != wants[name]:
            rows = (has[name][0], wants[name][0])
            if has[name][1:] == wants[name][1:] and (rows in resized or 0 < fewer == rows[0] - rows[1]):
                continue
            most = f"max_position_embeddings at most {own.max_position_embeddings}"
            needs.append(most if fewer < 0 else f"{name} of shape {list(has[name])}")
    if needs:
        raise InputError(f"Starting from {start.name} needs a model with {', '.join(needs)}.")


def _compare_configs(source: str, own: TransformersSpec, spec: TransformersSpec) -> None:
    if own.anatomy.architecture != spec.anatomy.architecture:
        raise InputError(
            f"{source} is a {own.anatomy.architecture}, and model.config a {spec.anatomy.architecture}. "
            "Unset model.config, and it comes with the weights."
        )
    changes = [
        f"{key} {own.config[key]} → {value}"
        for key, value in spec.config.items()
        if own.config.get(key, value) != value
    ]
    if changes:
        logger.warning(f"The model differs from {source} in {', '.join(changes)}.")
