"""What precision a model really has, read off its layers."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import torch
from torch import nn

from llm_quant.precision.formats.dtypes import dtype_name, is_native
from llm_quant.precision.inspection.names import brief
from llm_quant.precision.layers.apply import compute_dtype, is_linear, layer_names, weighted_modules
from llm_quant.precision.linear.kernels import has_kernel
from llm_quant.precision.linear.operands import emulation_dtype
from llm_quant.precision.recipes.built_in import shown_name
from llm_quant.precision.recipes.choices import COMPONENTS
from llm_quant.precision.recipes.recipe import PRODUCTS


@dataclass
class Part:
    """The layers of one component that share a precision. A tied weight is counted where it first appears."""

    component: str
    stored: str
    computed: str
    recipe: str | None
    native: bool
    params: int = 0
    layers: int = 0
    names: str = "all"  # of the component's layers


def uses_tf32(device_type: str) -> bool:
    """Whether fp32 matmuls round their operands to 10 bits of mantissa, as GPUs since Ampere can."""
    if device_type != "cuda":
        return False
    matmul = torch.backends.cuda.matmul
    # Where torch has the newer switch, reading the older one raises once someone has set the newer.
    allowed = matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
    return allowed and torch.cuda.get_device_capability() >= (8, 0)


def _as_run(precision: str, device_type: str) -> str:
    return "tf32" if precision == "fp32" and uses_tf32(device_type) else precision


def _products(module: nn.Module, device_type: str) -> list[tuple[str, bool]]:
    """For each matmul of a linear layer, the precision the device runs it in, and whether that is native."""
    dtype, recipe = compute_dtype(module), getattr(module, "recipe", None)
    plain = (dtype_name(dtype), True) if is_native(dtype, device_type) else ("fp32", False)
    products = []
    for product in PRODUCTS:
        left, right = (None, None) if recipe is None else recipe.operands(product)
        if left is None and right is None:
            products.append(plain)
        elif left is not None and has_kernel(left, right, device_type, dtype):
            products.append((f"{'int' if left.format.is_integer else 'fp'}{left.format.bits}", True))
        elif recipe is not None and recipe.straight_through:
            products.append((plain[0], False))
        else:
            products.append((dtype_name(emulation_dtype(left, right, dtype, device_type)), False))
    return [(_as_run(precision, device_type), native) for precision, native in products]


def describe_precision(model: nn.Module, device_type: str) -> list[Part]:
    parts: dict[tuple, Part] = {}
    counted: set[torch.Tensor] = set()
    names, members = layer_names(model), defaultdict(list)
    for component, path, module in weighted_modules(model):
        own = list(module.parameters(recurse=False))
        dtype, recipe = compute_dtype(module), getattr(module, "recipe", None)
        if is_linear(module):
            products = _products(module, device_type)
            computed = " + ".join(dict.fromkeys(name for name, _ in products))
            native = all(native for _, native in products)
        else:
            computed = dtype_name(dtype) if is_native(dtype, device_type) else "fp32"
            native = is_native(dtype, device_type) and recipe is None
        if not native and computed == "fp32" and dtype != torch.float32:
            computed += f", rounded to {dtype_name(dtype)}"
        key = (component, dtype_name(own[0].dtype), computed, recipe and shown_name(recipe), native)
        part = parts.setdefault(key, Part(*key))
        part.layers += 1
        part.params += sum(param.numel() for param in own if param not in counted)
        counted.update(own)
        members[key].append(names[path])
    for key, part in parts.items():
        if others := [
            name for each in members if each != key and each[0] == part.component for name in members[each]
        ]:
            part.names = brief(members[key], others)
    return sorted(parts.values(), key=lambda part: COMPONENTS.index(part.component))


def matmul_shares(model: nn.Module, device_type: str, attention_flops: float) -> dict[str, float]:
    """The share of a token's FLOPs that runs in each precision, for weighting a device's peak."""
    flops: Counter[str] = Counter()
    attention = "fp32"
    for component, _, module in weighted_modules(model):
        if not is_linear(module):
            continue
        for precision, _ in _products(module, device_type):
            flops[precision] += 2 * module.weight.numel()
        if component == "decoder" and is_native(compute_dtype(module), device_type):
            attention = dtype_name(compute_dtype(module))
    flops[_as_run(attention, device_type)] += int(attention_flops)
    return {precision: count / flops.total() for precision, count in flops.items()}
