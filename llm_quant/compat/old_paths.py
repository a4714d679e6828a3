"""The import paths of 2022, which titans and users' config files still use."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

# Gone from their old place, with all their submodules.
_MOVED = {
    **{
        f"colossalai.{name}": f"colossalai.legacy.{name}"
        for name in (
            "constants",
            "context.parallel_mode",
            "core",
            "engine",
            "global_variables",
            "nn.layer.base_layer",
            "nn.layer.parallel_3d",
            "nn.layer.wrapper",
            "pipeline.utils",
            "registry",
            "trainer",
            "utils.activation_checkpoint",
            "zero.init_ctx",
            "zero.shard_utils",
        )
    },
    "titans.model.quant_gpt": "llm_quant.models",  # in no release of titans
}
# Still there, but without the names that went to `colossalai.legacy`.
_EMPTIED = ("amp", "context", "nn", "nn.layer", "nn.layer.utils")
# Their `__init__` imports vision and MoE models that need removed or optional packages.
_TITANS_PACKAGES = ("titans", "titans.model", "titans.layer", "titans.loss")


class _MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports a module from its new path, so that both paths share one set of classes."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        for old, new in _MOVED.items():
            if name == old or name.startswith(f"{old}."):
                return importlib.machinery.ModuleSpec(name, self, origin=new + name[len(old) :])
        return None

    def exec_module(self, module: Any) -> None:
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.origin)


class _ModelZoo(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Provides `model_zoo`, ColossalAI 0.0's name for titans' GPT, unless the user has such a package."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        is_ours = name == "model_zoo" or (name in ("model_zoo.gpt", "model_zoo.gpt.gpt") and not path)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None

    def exec_module(self, module: Any) -> None:
        def find(name: str) -> Any:
            home = "titans.loss.lm_loss" if name == "GPTLMLoss" else "titans.model.gpt"
            if name == "gpt" or name.startswith("_") or module.__name__ == "model_zoo":
                raise AttributeError(name)  # a submodule, which the import then looks for
            return getattr(importlib.import_module(home), name)

        module.__getattr__ = find


def install() -> None:
    sys.meta_path.insert(0, _MovedModules())
    sys.meta_path.append(_ModelZoo())
    for name in _EMPTIED:
        old = importlib.import_module(f"colossalai.{name}")
        new = importlib.import_module(f"colossalai.legacy.{name}")
        for key, value in vars(new).items():
            if not key.startswith("_") and not isinstance(value, ModuleType):
                vars(old).setdefault(key, value)
    _restore_titans()


def _restore_titans() -> None:
    """Make titans' GPT importable. Its other models do not import on ColossalAI 0.5.0, and are skipped."""
    for name in _TITANS_PACKAGES:
        spec = importlib.util.find_spec(name)
        assert spec is not None, f"{name} is not installed"
        sys.modules[name] = importlib.util.module_from_spec(spec)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, sys.modules[name])

    # Mixture-of-experts support was removed; titans' GPT imports two of its names without using them.
    moe_context = ModuleType("colossalai.context.moe_context")
    vars(moe_context)["MOE_CONTEXT"] = SimpleNamespace(is_initialized=False)
    sys.modules[moe_context.__name__] = moe_context
    vars(sys.modules["colossalai.nn.layer"])["MoeModule"] = None
    vars(importlib.import_module("titans.model.gpt"))["__getattr__"] = _missing_factory


def _missing_factory(name: str) -> Any:
    """Find a size that titans does not export, or a `*_pipeline` factory, which it never released."""
    theirs, size = sys.modules["titans.model.gpt.gpt"], name.removesuffix("_pipeline")
    if not name.startswith("gpt") or not hasattr(theirs, size):
        raise AttributeError(f"module 'titans.model.gpt' has no attribute {name!r}")
    if size == name:
        return getattr(theirs, name)
    return getattr(importlib.import_module("titans.model.quant_gpt"), f"quant_{size}")
