"""Whether a run's recipes suit its model, its layout, its schedule and the run that it branches from."""

from llm_quant.checkpoints.stored import Checkpoint
from llm_quant.colossal.recipes import check_layout
from llm_quant.config import RunConfig
from llm_quant.errors import InputError
from llm_quant.precision.inspection.reach import warn_of_unreached_weights
from llm_quant.precision.layers.apply import QuantizableLayers, check_same_learnt
from llm_quant.precision.recipes.choices import any_learns_scales
from llm_quant.precision.recipes.schedule import in_entry
from llm_quant.precision.recipes.storage import quantization_from_json
from llm_quant.run_setup.check.layout import Layout
from llm_quant.runs.branch import Trunk


def check_recipes(config: RunConfig, layout: Layout, trunk: Trunk | None) -> None:
    """Check every entry of the precision's schedule now, so that none fails at its step."""
    if not any(config.quantizations) and trunk is None:
        return
    skeleton, parallel = layout.spec.skeleton(), layout.parallel
    layers = QuantizableLayers(skeleton)
    first = layers.choose(config.quantization)
    for when, quantization in config.quantization_schedule.items():
        try:
            chosen = layers.choose(quantization)
        except InputError as error:
            raise in_entry(when, error) from None
        check_same_learnt(first, chosen, f"quantization_schedule[{when}]")
    if trunk is not None:
        theirs = quantization_from_json(Checkpoint(trunk.checkpoint).manifest["quantization"])
        if any_learns_scales(theirs) or any_learns_scales(config.quantization):
            check_same_learnt(layers.choose(theirs), first, f"A branch from {trunk.folder.path}")
    for quantization in config.quantizations:
        check_layout(layers.choose(quantization), parallel.tensor, parallel.pipeline, parallel.zero, layers)
        warn_of_unreached_weights(skeleton, quantization)
