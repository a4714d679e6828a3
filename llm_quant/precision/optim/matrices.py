"""Find the matrices that Muon trains in any model. One weight may hold several.

Queries, keys and values often share a weight, as do a gate and what it gates, or a mixture's experts. Made
orthogonal as one, the part with the largest gradients would take nearly all of the step.
"""

import gc
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from llm_quant.errors import InputError
from llm_quant.precision.anatomy import is_transposed, weighted_modules
from llm_quant.precision.mixtures import is_transposed_stack, routers_in, stack_shape, stacks_of
from llm_quant.precision.optim.splits import Split, split_of

_NO_MATRIX = re.compile(r"bias|emb|(^|_)pos|^w[tp]e$|^A_log$")  # tables that multiply nothing, by their names


class Matrices(NamedTuple):
    """How a weight divides into matrices."""

    shape: tuple[int, int, int]  # a stack, of experts or of one
    split: Split
    is_transposed: bool = False  # the outputs are the last dimension

    def views(self, weight: torch.Tensor) -> list[torch.Tensor]:
        """Return each matrix as (repeats of the split, outputs in each, inputs). `weight` is contiguous."""
        stack = weight.view(self.shape).mT if self.is_transposed else weight.view(self.shape)
        parts = stack.unflatten(1, (-1, sum(self.split))).split(list(self.split), 2)
        return [matrix for part in parts for matrix in part]


def matrices_in(model: nn.Module) -> dict[torch.Tensor, Matrices]:
    """Return those of the model's weights that multiply, other than its embeddings, routers and head."""
    modules, weighted = dict(model.named_modules()), list(weighted_modules(model))
    others = [module for component, _, module in weighted if component != "decoder" or _is_table(module)]
    if not any(component == "head" for component, *_ in weighted):
        others += _unnamed_head(modules)
    others += [router for router in routers_in(model) if not hasattr(router, "muon_split")]
    excluded = {param for module in others for param in module.parameters(recurse=False)}
    return {
        param: matrices_of(modules, path, name)
        for _, path, module in weighted
        for name, param in module.named_parameters(recurse=False)
        if param not in excluded and _multiplies(module, name, param)
    }


def matrices_among(params: Sequence[torch.Tensor]) -> dict[torch.Tensor, Matrices]:
    """Return `matrices_in` the models that these belong to. A 2-D tensor of no model is one matrix."""
    found: dict[torch.Tensor, Matrices | None] = {
        param: Matrices((1, len(param), param.shape[1]), (len(param),))
        for param in params
        if param.dim() == 2
    }
    for model in _models_holding(set(params)):
        found |= dict.fromkeys(model.parameters()) | matrices_in(model)
    return {param: each for param in params if (each := found.get(param))}


def _models_holding(params: set[torch.Tensor]) -> list[nn.Module]:
    """Return the outermost modules that hold any of them, the largest last.

    An optimizer is given bare parameters, which do not know their modules. The garbage collector does.
    """
    if not any(isinstance(param, nn.Parameter) for param in params):
        return []
    live = [
        each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)
    ]
    inner = {id(child) for module in live for child in module.children()}
    models = [each for each in live if id(each) not in inner and not params.isdisjoint(each.parameters())]
    return sorted(models, key=lambda model: len(list(model.modules())))


def _is_table(module: nn.Module) -> bool:
    return "Embedding" in type(module).__name__ or isinstance(module, nn.Embedding)


def _multiplies(module: nn.Module, name: str, param: torch.Tensor) -> bool:
    return (param.dim() == 2 or name in stacks_of(module)) and not _NO_MATRIX.search(name)


def _unnamed_head(modules: dict[str, nn.Module]) -> list[nn.Module]:
    """Guess the head: outside the blocks, the last layer that scores a vocabulary, or else the last one."""
    tables = {path: module for path, module in modules.items() if isinstance(module, nn.Embedding)}
    lists = tuple(
        f"{path}.".lstrip(".") for path, module in modules.items() if isinstance(module, nn.ModuleList)
    )
    layers = {
        path: module
        for path, module in modules.items()
        if isinstance(module, nn.Linear) and not path.startswith(lists)
    }
    if not tables:
        return [*list(layers.values())[-1:]]
    first_path, first_table = next(iter(tables.items()))
    scoring = [layer for layer in layers.values() if layer.out_features == first_table.num_embeddings]
    outer = [layer for path, layer in layers.items() if path.count(".") <= first_path.count(".")]
    return [*(scoring or outer)[-1:]]


def matrices_of(modules: dict[str, nn.Module], path: str, name: str) -> Matrices:
    """Return how a parameter divides into matrices. `modules` are the whole model's, by path."""
    module = parent = modules[path]
    param, is_stack = getattr(module, name), name in stacks_of(module)
    if name.startswith("lora_"):  # an adapter is one matrix, however its layer's weight is laid out
        return Matrices((1, len(param), param.shape[1]), (len(param),))
    transposed = is_transposed_stack(module, name) if is_stack else is_transposed(module)
    shape = stack_shape(module, param) if is_stack else (1, len(param), param.shape[1])
    outputs, layer = shape[2 if transposed else 1], f"{path}.{name}".strip(".")
    if name == "weight" and path:  # then it is the layer's name that tells. titans and PEFT wrap their layers
        layer = re.sub(r"\.(module|base_layer)$", "", path)
        parent_path, _, name = layer.rpartition(".")
        parent = modules[parent_path]
    split = getattr(module, "muon_split", None) or split_of(parent, name, outputs)
    if not split or min(split) < 1 or outputs % sum(split):
        raise InputError(
            f"Muon cannot tell how the {outputs} outputs of {layer} divide into projections. Set its "
            f"`muon_split` to their widths in order, such as (queries, keys, values), or to ({outputs},) "
            "if it is one matrix."
        )
    return Matrices(shape, tuple(split), transposed)
