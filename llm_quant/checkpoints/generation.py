"""A model's generation_config.json, on its way from a source through a run to an export.

The settings name token ids, so they travel with the tokenizer, which saves them in the run's folder.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

from llm_quant import hub
from llm_quant.data import Tokenizer, load_tokenizer
from llm_quant.data.tokens.load import TEMPLATE_FILE
from llm_quant.data.tokens.tokenizer import GENERATION_FILE, Settings
from llm_quant.errors import InputError
from llm_quant.models import folders
from llm_quant.models.protocol import Spec

_ALSO_IN_CONFIG = (
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty"),
)


def of_model(name: str) -> Settings:
    """Read the settings of a model of transformers. From the hub, its chat template is fetched with them."""
    if not Path(name).expanduser().exists():
        hub.fetch_extras(name, TEMPLATE_FILE, GENERATION_FILE)
    return read(folders.find_config(name))


def read(folder: Path) -> Settings:
    """Read the settings as transformers does, which turns to config.json if there is no such file."""
    file = folder / GENERATION_FILE
    if not file.is_file():
        return from_config(folders.read_config(folder)) if (folder / "config.json").is_file() else {}
    try:
        settings = dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{file} cannot be read: {error}. Correct or remove it.") from None
    settings.pop("_from_model_config", None)  # it lets config.json overrule them
    return settings


def from_config(config: Settings) -> Settings:
    return {key: config[key] for key in _ALSO_IN_CONFIG if config.get(key) is not None}


def names_end_of(settings: Settings, tokenizer: Tokenizer) -> bool:
    """Tell whether the ids in `settings` are this tokenizer's, by the one sign there is: a shared end."""
    ends: Any = settings.get("eos_token_id")
    return bool(set(ends if isinstance(ends, list) else [ends]) & set(tokenizer.stop_ids))


def for_other_tokenizer(generation: Settings, tokenizer: Tokenizer, spec: Spec) -> Settings:
    """Keep the settings that hold for a tokenizer which may not be the model's own."""
    if not names_end_of(generation, tokenizer):
        by_id = ("_id", "_ids", "suppress_tokens", "sequence_bias")
        return {key: value for key, value in generation.items() if not key.endswith(by_id)}
    if spec.vocab_size - 1 in (generation.get("suppress_tokens") or ()):  # padding, which it may now use
        return {key: value for key, value in generation.items() if key != "suppress_tokens"}
    return generation


def restored(stored: Tokenizer, generation: Settings, source: str) -> tuple[Tokenizer, Settings]:
    """Return the tokenizer of a run under DATA_RULES 1 or 2, which was trained without a BOS.

    Such a run may have stored no more than the vocabulary. The rest comes from its source, if at hand.
    """
    folder = Path(source).expanduser()
    if not folder.exists() and hub.is_name(source) and (cached := hub.cached(source, "tokenizer.json")):
        folder = cached.parent
    with contextlib.suppress(InputError):
        if folder.exists() and (whole := load_tokenizer(str(folder))).fingerprint == stored.fingerprint:
            return whole.without_start(), generation or read(folder)
    return stored.without_start(), generation


def completed(tokenizer: Tokenizer, spec: Spec) -> Settings:
    """Return the settings of an export: the source's, and the tokenizer's ids where it had none."""
    start = next(iter(tokenizer.start_ids), tokenizer.special_id("bos_token"))
    settings: Settings = {"bos_token_id": tokenizer.eos_id if start is None else start}
    if (pad := tokenizer.special_id("pad_token")) is not None:
        settings["pad_token_id"] = pad
    settings |= tokenizer.generation
    stops = tokenizer.stop_ids
    if settings.get("eos_token_id") != stops:
        settings["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    # Ids that only pad the vocabulary stay in the model, since the loss counts them, but are never sampled.
    if padding := range(tokenizer.vocab_size, spec.vocab_size):
        settings["suppress_tokens"] = sorted({*(settings.get("suppress_tokens") or ()), *padding})
    return settings
