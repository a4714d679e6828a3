"""The settings that choose parameters by pattern: `FREEZE` and `optimizer.groups`."""

import logging
import re
from typing import Any

from torch import nn

from llm_quant.config import RunConfig
from llm_quant.errors import InputError, did_you_mean
from llm_quant.models.protocol import Model, Spec
from llm_quant.precision.inspection.names import brief
from llm_quant.precision.layers.adapters import has_adapter, is_adapter, rounds_merged
from llm_quant.precision.layers.apply import every_layer, named_layers, parameter_of, weights_met
from llm_quant.precision.layers.learnt_scales import FIRST_SCALES, GAIN, is_scale, learning_layers
from llm_quant.precision.optim.matrices import matrices_in
from llm_quant.precision.patterns import COMPONENTS, Named, matching
from llm_quant.run_setup.check.skeleton import training_skeleton

logger = logging.getLogger(__name__)

_MATRICES = "matrices"  # the pattern for all but norms, biases and learnt scales
_QKV = re.compile(r"\b([qkv]_proj|qkv_proj|query_key_value|c_attn)$")
_FOR_MATRICES = {"momentum": True, "nesterov": True, "betas": False, "eps": False}  # among Muon's arguments


def named_by(key: str, pattern: str, model: Model) -> set[str]:
    """Return the matching parameters' names. A tied weight matches by either name, and gives its first."""
    first = {param: name for name, param in model.named_parameters()}
    every = {
        Named(component, f"{path}.{own}", f"{name}.{own}"): first[param]
        for (component, path, name), module in named_layers(model).items()
        for own, param in module.named_parameters(recurse=False)
        if own != FIRST_SCALES
    }
    if pattern == _MATRICES:
        return {name for param, name in first.items() if param.dim() > 1}
    if matched := matching(pattern, list(every)):
        return {every[each] for each in matched}
    words, known = [*COMPONENTS, _MATRICES], [each.name for each in every]
    raise InputError(
        f"{key} has {pattern!r}, which matches no parameter.{did_you_mean(pattern, [*words, *known])} "
        f"Use {', '.join(words)} or a pattern over names such as {', '.join(known[:4])}."
    )


def frozen_by_pattern(config: RunConfig, spec: Spec, also_frozen: tuple[str, ...]) -> frozenset[str]:
    if config.lora is not None:
        return _frozen_beside_adapters(config, spec)
    if not config.freeze:
        return frozenset()
    model = training_skeleton(config, spec)
    frozen = frozenset().union(*(named_by("FREEZE", pattern, model) for pattern in config.freeze))
    sizes = {
        name: param.numel() for name, param in model.named_parameters() if not name.endswith(FIRST_SCALES)
    }
    if not sizes.keys() - frozen - set(also_frozen):
        raise InputError("FREEZE freezes every parameter, so there is nothing to train.")
    head, stored_as = model.head_names()
    tied = " The head is the embedding, so both are." if head != stored_as and stored_as in frozen else ""
    listed = brief([name for name in sizes if name in frozen], [name for name in sizes if name not in frozen])
    total = spec.params + sum(size for name, size in sizes.items() if is_scale(name))
    logger.warning(
        f"{sum(sizes[name] for name in frozen):,} of {total:,} parameters are frozen: {listed}.{tied}"
    )
    return frozen


def _frozen_beside_adapters(config: RunConfig, spec: Spec) -> frozenset[str]:
    """Return the names of the base's parameters, and of the adapters that FREEZE matches."""
    model = training_skeleton(config, spec)
    names = [name for name, _ in model.named_parameters()]
    matched = set().union(*(named_by("FREEZE", pattern, model) for pattern in config.freeze))
    frozen, trained = (
        [n for n in names if is_adapter(n) and (n in matched) == each] for each in (True, False)
    )
    if not trained:
        raise InputError("FREEZE freezes every adapter, so there is nothing to train.")
    if frozen:
        logger.warning(f"FREEZE holds for these adapters: {brief(frozen, trained)}.")
    elif matched:
        logger.warning("FREEZE is not used: it matches no adapter, and `lora` freezes all else.")
    return frozenset(names) - set(trained)


def optimizer_groups(config: RunConfig, spec: Spec) -> dict[str, str]:
    """Return, by parameter, the last pattern of `optimizer.groups` that matches it."""
    if not config.optimizer.groups:
        return {}
    model, groups = training_skeleton(config, spec), config.optimizer.groups
    matched = {pattern: named_by("optimizer.groups", pattern, model) for pattern in groups}
    for pattern, names in matched.items() if config.lora else ():
        matched[pattern] = set(filter(is_adapter, names))
        if not matched[pattern]:
            raise InputError(f"optimizer.groups[{pattern!r}] matches no adapter, and all else is frozen.")
    winners = {name: pattern for pattern, names in matched.items() for name in names}
    for pattern in groups.keys() - winners.values():
        raise InputError(f"optimizer.groups[{pattern!r}] has no effect: later entries cover it. Remove it.")
    head, stored_as = model.head_names()
    if head != stored_as and stored_as in winners:
        logger.warning(
            f"The head is the embedding, so optimizer.groups[{winners[stored_as]!r}] holds for both."
        )
    if config.optimizer.sample.takes_matrices:
        found = matrices_in(model)
        matrices = {name for name, param in model.named_parameters() if param in found}
        for pattern, own in groups.items():
            rules = {name in matrices for name, winner in winners.items() if winner == pattern}
            if unused := [key for key in own if key in _FOR_MATRICES and _FOR_MATRICES[key] not in rules]:
                raise InputError(
                    f"optimizer.groups[{pattern!r}].{unused[0]} has no effect: Muon takes the blocks' "
                    "matrices, with momentum and nesterov, and AdamW the rest, with betas and eps."
                )
    return winners


def spared_flops(config: RunConfig, spec: Spec, frozen: frozenset[str]) -> int:
    """Return the FLOPs per token of the backward matmuls that frozen weights do not need."""
    if not frozen:
        return 0
    model = training_skeleton(config, spec) if config.lora else spec.skeleton()
    seq_length = config.seq_length
    is_frozen = {param for name, param in model.named_parameters() if name in frozen}
    layers, met = {layer.path: each for layer, each in every_layer(model).items()}, weights_met(model)
    for path in learning_layers(training_skeleton(config, spec)):
        if f"{path}.{GAIN}" not in frozen:  # its gradient comes from the weight's
            is_frozen.discard(parameter_of(layers[path]))

    def matmul_flops(module: nn.Module) -> float:
        inside = (each for each in every_layer(module).values() if each in met)
        return 2 * sum(met[each] for each in inside if parameter_of(each) in is_frozen)

    spared = sum(map(matmul_flops, model.blocks))
    if model.head.weight in is_frozen:
        spared += 2 * model.head.weight.numel()
    for module in (model.embed, *model.blocks):  # no gradient passes below the first weight that trains
        if not is_frozen.issuperset(module.parameters()):
            if config.lora is not None:  # the norm is frozen, so nothing wants the gradient of its output
                spared += sum(
                    matmul_flops(each) for name, each in module.named_modules() if _QKV.search(name)
                )
            break
        if module is not model.embed:
            spared += matmul_flops(module) + 2 / 3 * spec.attention_flops(seq_length) / spec.depth
    adapters = (
        _adapter_flops(each) * size / each.weight.numel() for each, size in met.items() if has_adapter(each)
    )
    return round(spared - sum(adapters))


def _adapter_flops(layer: Any) -> int:
    """Return an adapter's FLOPs per token. Merging is not counted: like rounding, it is not per token."""
    matmuls = 2 if rounds_merged(getattr(layer, "recipe", None)) else 3
    return 2 * matmuls * (layer.lora_A.numel() + layer.lora_B.numel())
