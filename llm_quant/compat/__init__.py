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
        cpu.complete_cpu_accelerator()
        cpu.track_seeds_on_cpu()
        cpu.initialize_ddp_on_cpu()
        cpu.place_fsdp_on_cpu()
        cpu.log_memory_on_cpu()
    legacy.accept_ipv4_hosts()
    legacy.destroy_groups_without_deadlock()
    legacy.skip_unset_clipping()
    legacy.bind_activation_checkpoint()
    legacy.checkpoint_only_in_training()
    sharding.call_collectives_by_their_new_names()
    sharding.hide_deprecations()
    sharding.send_between_stages_on_gloo()
    sharding.use_plain_layer_norm_in_1d()
    sharding.cut_every_vocabulary_in_3d()
    old_paths.restore_colossalai_paths()
    old_paths.restore_titans()
    old_paths.restore_titans_factories()


def import_colossalai_quietly() -> None:
    # It imports the compiler, which would start a second Python on every rank before anything compiles.
    os.environ.setdefault("TORCH_WARM_POOL", "0")
    with quiet_imports():
        for module in ("colossalai.legacy.trainer", "colossalai.legacy.nn", "colossalai.booster"):
            importlib.import_module(module)
