"""Find the layers of any model, and put recipes on them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from llm_quant.compat.torch_private import has_forward_pre_hook
from llm_quant.errors import InputError
from llm_quant.precision.anatomy import OTHER_LINEARS, as_matrix, weighted_modules
from llm_quant.precision.formats.dtypes import dtype_name
from llm_quant.precision.layers import modules as layers
from llm_quant.precision.layers.adapters import adapted_linear, check_takes_adapter, has_adapter
from llm_quant.precision.layers.experts import Projection, projections_of, route_through, stacks_in
from llm_quant.precision.layers.learnt_scales import add_scales, learns_scales, served_weight
from llm_quant.precision.linear.backends.triton_8bit import can_fuse
from llm_quant.precision.linear.function import linear
from llm_quant.precision.linear.history import AmaxHistory
from llm_quant.precision.linear.matmuls import LayerState
from llm_quant.precision.mixtures import routers_in, token_shares
from llm_quant.precision.patterns import Named, matching
from llm_quant.precision.recipes.choices import Choice, choose_layers, parse_quantization
from llm_quant.precision.recipes.recipe import Recipe
from llm_quant.precision.weights.tensor import cast, is_stored


def layer_names(model: nn.Module) -> dict[str, str]:
    """Map each module's path to our name for it. A model with other paths translates in `layer_name`."""
    names, root, translate = {}, "", None
    for path, module in model.named_modules():
        if translate is None and hasattr(type(module), "layer_name"):  # not the instance's: FSDP forwards it
            root, translate = f"{path}.".lstrip("."), module.layer_name
        name = path.removeprefix(root).replace("._fsdp_wrapped_module", "")
        names[path] = translate(name) if translate and name and path.startswith(root) else name
    return names


def named_layers(model: nn.Module) -> dict[Named, nn.Module]:
    """Return every module that holds parameters of its own, by its component, its path and our name."""
    names = layer_names(model)
    return {Named(part, path, names[path]): module for part, path, module in weighted_modules(model)}


def every_layer(model: nn.Module) -> dict[Named, nn.Module]:
    """Return `named_layers`, and after each module that holds stacks of experts, their projections."""
    found, stacks = {}, stacks_in(model)
    for layer, module in named_layers(model).items():
        found[layer] = module
        for each in projections_of(stacks.get(layer.path, [])):  # a router's takes its place
            found[_below(layer, each.label)] = each
    return found


def _below(layer: Named, label: str) -> Named:
    return Named(layer.component, f"{layer.path}.{label}".strip("."), f"{layer.name}.{label}".strip("."))


def weights_met(model: nn.Module) -> dict[nn.Module, float]:
    """Return how many of each linear layer's weights a token meets. An expert gets only some tokens."""
    shares = token_shares(model)
    return {
        each: each.weight.numel() * shares[each.stack.holder if isinstance(each, Projection) else each]
        for each in every_layer(model).values()
        if is_linear(each)
    }


def parameter_of(layer: nn.Module) -> torch.Tensor:
    """Return the parameter that holds a linear layer's weight."""
    return layer.stack.whole if isinstance(layer, Projection) else layer.weight


def is_linear(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return False  # nn.MultiheadAttention reads its weight and never calls it
    plain = type(module).forward is nn.Linear.forward
    return plain or isinstance(module, layers.Linear | Projection) or type(module).__name__ in OTHER_LINEARS


def is_embedding(module: nn.Module) -> bool:
    if type(module).forward is nn.Embedding.forward:
        return module.max_norm is None and not (module.sparse or module.scale_grad_by_freq)
    return isinstance(module, layers.Embedding)


def compute_dtype(module: nn.Module) -> torch.dtype:
    """Return the dtype that a layer computes in. A tied head declares the one it casts the weight to."""
    return getattr(module, "compute_dtype", None) or next(module.parameters(recurse=False)).dtype


class QuantizableLayers:
    """A model's linear and embedding layers, found while it is whole, before a parallel layout cuts it."""

    def __init__(self, model: nn.Module) -> None:
        every, routers = every_layer(model), routers_in(model)
        self.modules = {layer: each for layer, each in every.items() if is_linear(each) or is_embedding(each)}
        self._dtypes = {layer: compute_dtype(module) for layer, module in self.modules.items()}
        self.columns = {layer: as_matrix(each, each.weight).shape[1] for layer, each in self.modules.items()}
        self._stored_dtypes = {layer: module.weight.dtype for layer, module in self.modules.items()}
        holders = {module: layer for layer, module in every.items()}
        self.routers = {layer for layer, module in every.items() if module in routers}
        self._stack_names: dict[Named, Named] = {}  # of the parameter that a projection is part of
        for layer, module in every.items():
            if isinstance(module, Projection) and module.stack.is_router:
                self.routers.add(layer)
            elif isinstance(module, Projection):
                self._stack_names[layer] = _below(holders[module.stack.holder], module.stack.name)
        self._expert_paths = {layer.path: layer for layer in self._stack_names}

    def matching(
        self, pattern: str, others: Sequence[Named] = (), spares_routers: bool = True
    ) -> list[Named]:
        """Return the layers that a pattern matches. It reaches routers only if it matches nothing else."""
        if pattern in self._expert_paths:  # an export's setting may list each of thousands
            return [self._expert_paths[pattern]]
        matched = matching(pattern, [*self.modules, *others])
        if self._stack_names.keys().isdisjoint(matched):  # it may name a stack, as in `*.gate_up_proj`
            stacks = set(matching(pattern, list(dict.fromkeys(self._stack_names.values()))))
            matched += [layer for layer, stack in self._stack_names.items() if stack in stacks]
        return [layer for layer in matched if not (spares_routers and layer in self.routers)] or matched

    def keys(self, choices: dict[str, Choice], others: Sequence[Named] = ()) -> dict[Named, str]:
        """Return the key of `choices` that decides each layer, and each of the `others` that one matches."""
        return choose_layers(
            choices,
            list(self.modules),
            lambda key: self.matching(key, others, isinstance(choices[key], Recipe)),
        )

    def choose(self, quantization: Any) -> dict[Named, Recipe | None]:
        """Return the layers that a `quantization` setting reaches, with their recipes."""
        choices, chosen = parse_quantization(quantization), {}
        for layer, key in self.keys(choices).items():
            choice = choices[key]
            self._check(key, choice, layer)
            chosen[layer] = choice if isinstance(choice, Recipe) else None
        return chosen

    def recipes(self) -> dict[Named, Recipe | None]:
        """Return the recipe that each layer has now."""
        return {layer: getattr(module, "recipe", None) for layer, module in self.modules.items()}

    def histories(self) -> dict[str, AmaxHistory]:
        states = {layer.name: getattr(module, "quant_state", None) for layer, module in self.modules.items()}
        return {name: state.history for name, state in states.items() if state and state.history}

    def _check(self, key: str, choice: Choice, layer: Named) -> None:
        if isinstance(choice, torch.dtype) and choice != self._dtypes[layer]:
            raise InputError(
                f"quantization[{key!r}] asks for {dtype_name(choice)}, but {layer.name} is "
                f"{dtype_name(self._dtypes[layer])}. Set the model's dtype to match, or use None for no "
                "recipe."
            )
        if isinstance(choice, Recipe) and choice.weights is None and is_embedding(self.modules[layer]):
            raise InputError(
                f"quantization[{key!r}]: {layer.name} has only weights, and {choice.name} leaves those alone."
            )
        if isinstance(choice, Recipe) and choice.learn_scales and is_stored(self.modules[layer].weight):
            raise InputError(
                f"quantization[{key!r}]: {layer.name} is stored with its scales, so it cannot learn others. "
                "Drop learn_scales."
            )
        is_own_router = isinstance(self.modules[layer], Projection) and layer in self.routers
        if isinstance(choice, Recipe) and choice.learn_scales and is_own_router:
            raise InputError(f"quantization[{key!r}]: {layer.name} is a router, which cannot learn scales.")
        if isinstance(choice, Recipe) and has_adapter(self.modules[layer]):
            check_takes_adapter(choice)
        stored, computed = self._stored_dtypes[layer], self._dtypes[layer]
        is_cast = computed not in (stored, torch.float32)
        if isinstance(choice, Recipe) and choice.server and is_cast and not choice.learn_scales:
            raise InputError(
                f"quantization[{key!r}]: {layer.name} would round a {dtype_name(computed)} copy of its "
                f"{dtype_name(stored)} weight, and an export the weight itself. Give the head the "
                "embedding's dtype, or the recipe server=None."
            )


def check_same_learnt(
    before: dict[Named, Recipe | None], after: dict[Named, Recipe | None], who: str
) -> None:
    """Refuse a change of recipes that would add or drop learnt scales, which are parameters."""
    for layer in {**before, **after}:
        old, new = (
            each and each.learn_scales and each.weights for each in (before.get(layer), after.get(layer))
        )
        if (old or new) and old != new:
            raise InputError(
                f"{who} would change the learnt scales of {layer.name}, which are parameters. Keep "
                "learn_scales and the grid as they were, or start a new run with INIT_FROM."
            )


def apply_quantization(model: nn.Module, quantization: Any) -> None:
    """Give the chosen layers their recipes, in place. Only learnt scales add parameters."""
    found = QuantizableLayers(model)
    recipes = found.choose(quantization)
    learning = {
        layer: found.modules[layer].recipe for layer in recipes if learns_scales(found.modules[layer])
    }
    check_same_learnt(learning, {layer: recipes[layer] for layer in learning}, "quantization")
    for layer, chosen in recipes.items():
        module = found.modules[layer]
        set_recipe(module, chosen, torch.device("cpu") if module.weight.is_meta else module.weight.device)
    add_scales(found.modules.values())


def set_recipe(module: nn.Module, chosen: Recipe | None, device: torch.device) -> None:
    """Give a layer a recipe, or none. Its amax history goes on if the new one has the same length."""
    earlier, state = getattr(module, "quant_state", None), LayerState()
    state.can_fuse = chosen is not None and can_fuse(chosen)
    if chosen is not None and chosen.history:
        state.history = AmaxHistory(chosen.history, device)
        if earlier is not None and earlier.history is not None and earlier.history.length == chosen.history:
            state.history.load(earlier.history.to_json())
    vars(module).update(recipe=chosen, quant_state=None if chosen is None else state)
    route_forward(module)


def route_forward(module: nn.Module) -> None:
    """Have a layer of another class compute by our functions, if it has a recipe, codes or an adapter."""
    if isinstance(module, layers.Linear | layers.Embedding):
        return
    vars(module).pop("forward", None)
    if getattr(module, "recipe", None) is not None or is_stored(module.weight) or has_adapter(module):
        vars(module).update({"recipe": None, "quant_state": None} | vars(module))
        forward: Any = layers.Embedding.forward if is_embedding(module) else _linear_forward
        vars(module)["forward"] = functools.partial(forward, module)  # survives deepcopy and pickle
        if not has_forward_pre_hook(module, _must_be_called):
            module.register_forward_pre_hook(_must_be_called)
    if isinstance(module, Projection):
        route_through(module)


def _must_be_called(module: nn.Module, inputs: Any) -> None:
    """Do nothing. Without a hook, torch's Transformer layers read the weights directly in inference."""


def _linear_forward(module: Any, input: torch.Tensor) -> torch.Tensor:
    weight, bias = as_matrix(module, served_weight(module)), module.bias
    device_type = input.device.type
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        weight, bias = cast(weight, dtype), None if bias is None else bias.to(dtype)
    with torch.autocast(device_type, enabled=False):  # or it would round the emulation's fp32 operands
        if has_adapter(module):
            return adapted_linear(module, input, weight, bias)
        return linear(input, weight, bias, module.recipe, module.quant_state)
