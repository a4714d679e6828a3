"""A model's spec and weights from what was stored: a run's arguments, or a folder of transformers."""

import functools
from pathlib import Path
from typing import Any

from llm_quant.compat.transformers_5 import Readers
from llm_quant.errors import InputError
from llm_quant.models import folders
from llm_quant.models.choose import is_transformers
from llm_quant.models.folders import Reader
from llm_quant.models.gpt import convert, families
from llm_quant.models.gpt.spec import GPTSpec
from llm_quant.models.protocol import Spec
from llm_quant.models.transformers.spec import TransformersSpec

_LONGEST_DEFAULT_WINDOW = 2048  # some models have a hundred thousand positions, or no limit


def read_spec(arguments: dict[str, Any]) -> Spec:
    if "config" in arguments:
        return TransformersSpec.from_stored(arguments)
    if arguments["activation"].startswith("custom"):
        raise InputError("its activation is a function of its config file, which stored weights cannot run.")
    return GPTSpec.from_arguments(**arguments)


def check_family(source: str, spec: Spec, model_type: Any) -> None:
    """Refuse a `model.type` that cannot start from weights of this spec."""
    if isinstance(spec, TransformersSpec) and not is_transformers(model_type):
        raise InputError(f'{source} is a transformers model. Set model = dict(type="TransformersLM").')
    if isinstance(spec, GPTSpec) and is_transformers(model_type):
        raise InputError(f"{source} is a QuantGPT. Set model.type to that, or export it first.")


def read_transformers(
    name: str, config: dict[str, Any], model_type: Any, files: Readers | None = None
) -> tuple[Spec, Reader, int]:
    """A transformers model's spec, a reader of its weights, and the window to score it in.

    Without a `model.type`, a GPT-2 or GPT-NeoX becomes a `QuantGPT`. `files` stand in for the folder's.
    """
    ours = None
    is_left_as_it_is = model_type is None and families.is_llama(config.get("model_type"))
    try:
        if not is_transformers(model_type) and not is_left_as_it_is:
            ours = convert.spec_from_transformers(config)
    except InputError as error:
        if model_type is not None:
            advice = 'To train it as it is, set model = dict(type="TransformersLM").'
            raise InputError(f"{error} {advice}") from None
    if ours is not None:
        return ours, _converting(files or folders.find_weights(name), ours), ours.max_position_embeddings
    spec = TransformersSpec.from_arguments({"architectures": None, **config})
    read = folders.weight_reader(files or folders.find_weights(name), spec.skeleton())
    return spec, read, min(spec.max_position_embeddings, _LONGEST_DEFAULT_WINDOW)


def _converting(path: Path | Readers, spec: GPTSpec) -> Reader:
    family = convert.family_of(spec)
    needed = ([each] for name in spec.shapes() for each in family.names_of(name))
    blocks = family.names_of("blocks.")[0].rstrip(".")
    read = folders.checked_reader(folders.open_files(path), f"{family.body}.", needed, blocks, spec.depth)
    return functools.partial(convert.weight_from_transformers, read=read, spec=spec)
