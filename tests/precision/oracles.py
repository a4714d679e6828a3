"""Reference code from packages that cannot be imported here. `make test` puts them in the environment."""

import ast
import functools
import sys
import types
from pathlib import Path
from unittest import mock

import torch

FOLDER = Path(sys.prefix, "oracles")


def _run(path, name):
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(path.read_text(), path, "exec"), vars(module))
    return module


@functools.cache
def transformer_engine_nvfp4():
    """Its pure-Python reference, with stand-ins for the compiled package around it."""

    class Quantizer:
        def __init__(self, rowwise, columnwise):
            self.rowwise_usage, self.columnwise_usage = rowwise, columnwise

    root, folder = "transformer_engine.pytorch", FOLDER / "transformer_engine/pytorch/custom_recipes"
    recipes = types.SimpleNamespace(gemm=mock.Mock())
    bases = types.SimpleNamespace(Quantizer=Quantizer, QuantizedTensorStorage=object)
    with mock.patch.dict(sys.modules, {f"{root}.custom_recipes": recipes, f"{root}.quantized_tensor": bases}):
        recipes.reference_utils = _run(folder / "reference_utils.py", "reference_utils")
        return _run(folder / "reference_nvfp4.py", "reference_nvfp4")


@functools.cache
def torchao_blockwise():
    """The plain PyTorch functions from a file of Triton kernels."""
    path = FOLDER / "torchao/prototype/blockwise_fp8_training/kernels.py"
    tree = ast.parse(path.read_text())
    tree.body = [each for each in tree.body if getattr(each, "name", "").startswith("torch_blockwise_scale")]
    names = {"torch": torch, "Tuple": tuple, "EPS": 1e-12, "e4m3_dtype": torch.float8_e4m3fn}
    exec(compile(tree, path, "exec"), names)
    return types.SimpleNamespace(**names)
