"""The trained weights that a run starts from: `INIT_FROM` or `model.pretrained`."""

from pathlib import Path

from llm_quant.checkpoints.base import find_base
from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.checkpoints.rounding import for_training
from llm_quant.checkpoints.source import Pretrained
from llm_quant.checkpoints.stored import list_checkpoints, newest_manifest
from llm_quant.config import RunConfig
from llm_quant.errors import InputError, prefixing
from llm_quant.models.protocol import Spec
from llm_quant.models.stored import check_family, read_spec
from llm_quant.runs.folder import RunFolder


def open_init_from(config: RunConfig, out: Path | None, trunk: Path | None) -> Pretrained | None:
    """Open the starting weights. A run with a checkpoint, or a trunk's, may have lost them."""
    if config.init_from is None:
        return None
    key = "model.pretrained" if "pretrained" in config.model else "INIT_FROM"
    try:
        start = open_pretrained(config.init_from, key, config.model["type"])
    except InputError as error:
        if trunk is None and (out is None or not list_checkpoints(RunFolder(out).checkpoints)):
            raise
        if (earlier := newest_manifest(trunk, out)) and "lora" in earlier.manifest:  # it lacks its base
            with prefixing(f"{error} Set {key} to where it is now. As for {trunk or out}"):
                return find_base(earlier, read_spec(earlier.manifest["model"]), open_pretrained).start
        start = open_pretrained(str(trunk or out), "BRANCH_FROM" if trunk else "--out")
    check_family(f"{key} {start.name}", start.spec, config.model["type"])
    return for_training(start, config.quantization)


def check_fits(start: Pretrained, spec: Spec) -> None:
    """Refuse a model that cannot take these weights. It may have a larger vocabulary and fewer positions."""
    own = start.spec
    spec.compare_with_start(start.name, own)
    keys = [key for key in spec.fixed_by_weights if getattr(own, key) != getattr(spec, key)]
    needs = [f"{key} {getattr(own, key)}" for key in keys]
    if spec.vocab_size < own.vocab_size:
        needs.append(f"vocab_size at least {own.vocab_size}")
    if lacking := ", ".join(needs) or _first_misfit(own, spec):
        raise InputError(f"Starting from {start.name} needs a model with {lacking}.")


def _first_misfit(own: Spec, spec: Spec) -> str | None:
    has, wants = own.shapes(), spec.shapes()
    fewer_positions = own.max_position_embeddings - spec.max_position_embeddings
    for name in {**has, **wants}:
        if name not in wants and name == own.skeleton().head_names()[0]:
            return f"a head that is not tied to the embedding, since it has its own {name}"
        if name not in has or name not in wants:
            return name if name in has else f"no {name}"
        rows = (has[name][0], wants[name][0]) if has[name] else None
        loses_positions = rows and 0 < fewer_positions == rows[0] - rows[1]
        is_resized = loses_positions or rows == (own.vocab_size, spec.vocab_size)
        if has[name] == wants[name] or (is_resized and has[name][1:] == wants[name][1:]):
            continue
        if fewer_positions < 0:
            return f"max_position_embeddings at most {own.max_position_embeddings}"
        return f"{name} of shape {list(has[name])}"
    return None
