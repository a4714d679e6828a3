"""Everything that adapts ColossalAI 0.5.0 and titans 0.0.7. No other package patches anything.

Internal: `llm_quant.launch` and loading a config apply it.
"""

import functools
import importlib
import os

from logging_hooks.compat import quiet_imports

__all__ = ["import_colossalai_quietly", "install"]


@functools.cache
def install() -> None:
    """Apply every adaptation, once. Call it before importing ColossalAI's trainer or titans."""
    import_colossalai_quietly()
    import torch

    from llm_quant.compat import cpu, legacy, old_paths, sharding

    if not torch.cuda.is_available():
        cpu.install()
    legacy.install()
    sharding.install()
    old_paths.install()


def import_colossalai_quietly() -> None:
    # It imports the compiler, which would start a second Python on every rank before anything compiles.
    os.environ.setdefault("TORCH_WARM_POOL", "0")
    with quiet_imports():
        from llm_quant.compat import galore

        galore.import_optimizers_without_bitsandbytes()
        for module in ("colossalai.legacy.trainer", "colossalai.legacy.nn", "colossalai.booster"):
            importlib.import_module(module)
