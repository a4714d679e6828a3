"""What transformers keeps beside a vocabulary: special tokens, chat templates, and whether a BOS is added."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.processors import PostProcessor, TemplateProcessing

Settings = dict[str, Any]

SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")
TEMPLATE_FILE = "chat_template.jinja"

# The rest names classes and files that a saved tokenizer lacks, and may hold an access token.
_KEPT = (
    *(f"{role}_token" for role in ("bos", "unk", "pad", "sep", "cls", "mask")),
    *("additional_special_tokens", "extra_special_tokens", "added_tokens_decoder", "chat_template"),
    *("model_max_length", "padding_side", "truncation_side", "clean_up_tokenization_spaces"),
)
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")  # these follow tokenizer.json alone


def read_settings(folder: Path) -> Settings:
    settings: Settings = {}
    for file in filter(Path.is_file, (folder / name for name in SETTINGS_FILES)):
        settings |= json.loads(file.read_bytes())
    files = {file.stem: file for file in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / TEMPLATE_FILE).is_file():
        files["default"] = folder / TEMPLATE_FILE
    named = [{"name": name, "template": file.read_text("utf-8")} for name, file in files.items()]
    if named:  # in the form that every version of transformers reads
        settings["chat_template"] = named[0]["template"] if list(files) == ["default"] else named
    if isinstance(settings.get("extra_special_tokens"), list):  # transformers 4 fails on a list there
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    return settings


def kept_settings(settings: Settings, eos_token: str) -> Settings:
    """Return the settings that a saved copy of the tokenizer needs."""
    kept = {key: settings[key] for key in _KEPT if key in settings}
    for key, value in kept.items():
        if key.endswith("_token") and isinstance(value, dict):  # as special_tokens_map.json has them
            kept[key] = {**value, "__type": "AddedToken"}
    if extra := kept.get("additional_special_tokens"):
        kept["additional_special_tokens"] = list(map(_content, extra))
    is_gpt2 = eos_token == "<|endoftext|>" and settings.get("tokenizer_class", "GPT2").startswith("GPT")
    return (
        {"bos_token": eos_token, "unk_token": eos_token} | kept if is_gpt2 else kept
    )  # the class's defaults


def special_token(settings: Settings, key: str) -> str | None:
    return _content(settings.get(key))


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def choose_post_processor(backend: tokenizers.Tokenizer, settings: Settings) -> PostProcessor | None:
    """Return the post-processor that adds a BOS or EOS. In classes like Llama's, `add_bos_token` decides."""
    own = backend.post_processor
    if settings.get("add_bos_token") is None or settings.get("tokenizer_class") in _GENERIC_CLASSES:
        return own

    def wanted(role: str) -> list[tuple[str, int]]:
        token = settings.get(f"add_{role}") and special_token(settings, role)
        return [(token, index)] if token and (index := backend.token_to_id(token)) is not None else []

    before, after = wanted("bos_token"), wanted("eos_token")
    if [[index for _, index in side] for side in (before, after)] == list(ids_around(own)):
        return own
    first, second = (
        [*(token for token, _ in before), text, *(token for token, _ in after)] for text in ("$A", "$B")
    )
    return TemplateProcessing(first, first + second, before + after)


def ids_around(post_processor: PostProcessor | None) -> tuple[list[int], list[int]]:
    """Return the ids that the post-processor puts before a text, and those after it."""
    if post_processor is None:
        return [], []
    text = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).encode("a")
    processed = post_processor.process(text)
    at = processed.special_tokens_mask.index(0)
    return processed.ids[:at], processed.ids[at + 1 :]
