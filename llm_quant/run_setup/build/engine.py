"""Build the model, its optimizer and the ColossalAI plugins that a layout needs, as an `Engine`."""

import logging
from typing import Any

from colossalai.booster import Booster
from colossalai.booster.plugin import Plugin
from colossalai.legacy.context import ParallelMode
from colossalai.legacy.core import global_context as gpc

from llm_quant import notices
from llm_quant.checkpoints.saving import restore_optimizer
from llm_quant.checkpoints.stored import Checkpoint
from llm_quant.colossal.engine import Engine
from llm_quant.colossal.parallel import inner_plugins
from llm_quant.colossal.parallel.shards import whole_shards
from llm_quant.colossal.plugin import QuantPlugin
from llm_quant.colossal.world import World
from llm_quant.run_setup.build.compilation import compile_blocks, inductor_options
from llm_quant.run_setup.build.optimizer import build_optimizer
from llm_quant.run_setup.check.layout import Layout
from llm_quant.run_setup.check.run import Setup
from llm_quant.run_setup.check.user_code import build_loss

logger = logging.getLogger(__name__)


def launch_config(setup: Setup) -> dict[str, Any]:
    """What `gpc.config` holds: the file's values, for users' hooks, and the layout as ColossalAI takes it."""
    parallel = setup.layout.parallel
    tensor = {"size": parallel.tensor, "mode": parallel.mode}
    if parallel.mode == "2.5d":
        tensor["depth"] = parallel.depth
    return {**setup.config.values, "parallel": {"pipeline": parallel.pipeline, "tensor": tensor}}


def build_engine(
    setup: Setup, world: World, checkpoint: Checkpoint | None, compiled: bool = False, entry: int = 0
) -> Engine:
    """Build the run's engine, with the recipes of that `entry` of the config's `quantizations`."""
    config, layout, spec = setup.config, setup.layout, setup.spec
    model = spec.build()
    stored = checkpoint or setup.start
    weights = stored.weight if stored else spec.first_weights(model, config.seed)
    if checkpoint is not None and setup.trunk is not None:  # its dtypes may be wider than the trunk's
        weights = checkpoint.exact_weight
    is_whole = not spec.cuts_itself and not layout.is_cut
    if is_whole:
        for shard in whole_shards(model).values():  # some optimizers make their state at once
            shard.fill(weights, world.device)
    for shard in whole_shards(model).values():
        # titans' 3D layers send each weight's gradient in any case, and wait for a hook to collect it.
        if shard.name in setup.frozen and layout.parallel.mode != "3d":
            shard.param.requires_grad_(False)
    if compiled:
        compile_blocks(model, world.device)

    plugin = QuantPlugin(
        _inner_plugin(layout),
        config.quantizations[entry],
        weight_update=config.weight_update,
        loss_scale=config.loss_scale,
        weights=None if is_whole else weights,
        saved_activations=config.saved_activations,
        step_in_backward=config.step_in_backward,
        communication=layout.communication,
    )
    booster = Booster(plugin=plugin)
    with notices.held_back() as held:
        boosted, optimizer, *_ = booster.boost(model, build_optimizer(setup, model, compiled))
    for notice in (each for each in held if each not in setup.notices):  # the run gives those as it starts
        logger.warning(notice)
    if compiled:
        optimizer.recipes.compile(inductor_options(world.device))
    frozen = {*setup.model.frozen, *setup.frozen}
    for shard in optimizer.partition.shards:  # only now: see `Freezing`
        if shard.name in frozen:
            shard.param.requires_grad_(False)
    if checkpoint is not None:
        restore_optimizer(checkpoint, optimizer)
    criterion = build_loss(config) or spec.criterion()
    return Engine(
        boosted,
        optimizer,
        criterion,
        booster=booster,
        clip_grad_norm=config.clip_grad_norm,
        accumulation=layout.accumulation,
    )


def _inner_plugin(layout: Layout) -> Plugin | None:
    parallel = layout.parallel
    if layout.world_size == 1:
        return None
    if parallel.ranks_per_replica == 1 or layout.spec.cuts_itself:
        return inner_plugins.data_parallel(
            parallel.zero, gpc.get_group(ParallelMode.DATA), layout.spec.skips_layers
        )
    return inner_plugins.model_parallel(
        parallel.tensor, parallel.pipeline, parallel.micro_batches, parallel.zero
    )
