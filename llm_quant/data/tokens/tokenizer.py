"""Tokenizers: raw bytes, or one of the `tokenizers` library's, from local files or the Hugging Face hub."""

import copy
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import tokenizers
from tokenizers.processors import PostProcessor

from llm_quant import hub
from llm_quant.data.tokens.settings import (
    SETTINGS_FILES,
    TEMPLATE_FILE,
    Settings,
    choose_post_processor,
    ids_around,
    kept_settings,
    read_settings,
    special_token,
)
from llm_quant.errors import InputError, did_you_mean

GPT2_TOKENIZER = hub.GPT2
GENERATION_FILE = "generation_config.json"

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
# The endings of a vocabulary's name and its merges'. Megatron's are gpt2-vocab.json and gpt2-merges.txt.
_PAIRS = (("vocab.json", "merges.txt"), ("encoder.json", "vocab.bpe"))
_CHOICES = 'Give "bytes", a hub name, a tokenizer.json, a vocab.json beside its merges.txt, or their folder.'


class Tokenizer:
    """Converts text to ids and back, with nothing added, truncated or padded. See `load_tokenizer`."""

    def __init__(
        self,
        name: str,
        backend: tokenizers.Tokenizer,
        eos_token: str,
        settings: Settings | None = None,
        post_processor: PostProcessor | None = None,
    ) -> None:
        self.name, self.eos_token = name, eos_token
        self.vocab_size: int = max(backend.get_vocab().values()) + 1
        self.eos_id: int = backend.token_to_id(eos_token)
        self.generation: Settings = {}  # the generation_config.json of the model that it came with
        self._backend, self._settings, self._post_processor = backend, settings or {}, post_processor

    @property
    def start_ids(self) -> list[int]:
        """The ids that transformers would put before each text: a BOS, or none."""
        return ids_around(self._post_processor)[0]

    @property
    def stop_ids(self) -> list[int]:
        """The ids that end a sample: the model's own, and the end of a document."""
        own = self.generation.get("eos_token_id")
        return list(dict.fromkeys([*([own] if isinstance(own, int) else own or []), self.eos_id]))

    def special_id(self, role: str) -> int | None:
        """Return the id of a role such as "pad_token", if the tokenizer has one."""
        token = special_token(self._settings, role)
        return None if token is None else self._backend.token_to_id(token)

    def with_generation(self, generation: Settings) -> "Tokenizer":
        changed = copy.copy(self)
        changed.generation = generation
        return changed

    def without_start(self) -> "Tokenizer":
        changed = copy.copy(self)
        changed._post_processor = None
        return changed

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and rules that `encode` follows, wherever they were loaded from."""
        return hashlib.sha256(f"{self.eos_id} {self._backend.to_str()}".encode()).hexdigest()[:16]

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def encode_batch(self, texts: list[str]) -> Iterable[Sequence[int]]:
        """Return the ids of each text, computed on all cores."""
        return (each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False))

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of `ids`. Ids that only pad a model's vocabulary are left out."""
        return self._backend.decode([int(i) for i in ids], skip_special_tokens=False)

    def save(self, folder: str | Path) -> None:
        """Write the files that `load_tokenizer` and transformers' `AutoTokenizer` read."""
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": self.eos_token,
            # Left out, each of these gets a default in transformers that changes the ids or the text.
            "add_prefix_space": getattr(self._backend.pre_tokenizer, "add_prefix_space", False),
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
            **self._settings,
        }
        backend = copy.deepcopy(self._backend)
        if self._post_processor is not None:
            backend.post_processor = self._post_processor
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")
        if self.generation:
            Path(folder, GENERATION_FILE).write_text(json.dumps(self.generation, indent=2), encoding="utf-8")


class ByteTokenizer(Tokenizer):
    """A tokenizer in which each UTF-8 byte is its own id, and byte 0 ends a document."""

    def __init__(self, settings: Settings | None = None, post_processor: PostProcessor | None = None) -> None:
        # The backend is what gets saved. ASCII stands for itself in it, so the end token matches only byte 0.
        vocab = {chr(byte) if byte < 128 else f"<0x{byte:02X}>": byte for byte in range(256)}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], byte_fallback=True))
        backend.decoder = tokenizers.decoders.ByteFallback()
        backend.add_special_tokens(["\0"])
        super().__init__("bytes", backend, "\0", settings, post_processor)

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_batch(self, texts: list[str]) -> Iterable[Sequence[int]]:
        return (memoryview(text.encode()) for text in texts)

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(i) for i in ids if i < 256).decode(errors="replace")


def load_tokenizer(spec: str) -> Tokenizer:
    """Load the tokenizer that `spec` names: "bytes", a local file or folder, or a model on the hub."""
    if spec == "bytes":
        return ByteTokenizer()
    path = Path(os.path.expanduser(spec))  # noqa: PTH111 (Path's raises for an unknown ~user)
    if spec and path.exists():
        tokenizer = _from_files(spec, path)
    elif hub.is_name(spec) and not spec.endswith((".json", ".txt")):
        name = hub.full_name(spec)
        tokenizer = _from_files(name, _on_the_hub(name))
    else:
        raise InputError(f"TOKENIZER {spec!r} does not exist. {_CHOICES}")
    as_bytes = ByteTokenizer(tokenizer._settings, tokenizer._post_processor)
    is_saved_bytes = tokenizer.vocab_size == 256 and tokenizer.fingerprint == as_bytes.fingerprint
    return as_bytes if is_saved_bytes else tokenizer


def _has_tokenizer(folder: Path) -> bool:
    pair = (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file()
    return pair or (folder / "tokenizer.json").is_file()


def _pair(file: Path) -> list[Path]:
    """Return the vocabulary and merges files, if `file` is named as one of the two."""
    for endings in _PAIRS:
        for ending in filter(file.name.endswith, endings):
            return [file.with_name(file.name.removesuffix(ending) + each) for each in endings]
    return []


def _locate(name: str, path: Path) -> list[Path]:
    """Return the tokenizer.json that `path` stands for, or else its vocabulary and merges files."""
    if path.name in _PAIRS[0] and _has_tokenizer(path.parent):
        path = path.parent  # a tokenizer.json there says more: it has the added tokens
    if path.is_dir():
        patterns = ("tokenizer.json", "vocab.json", "*tokenizer.json", "*vocab.json", "encoder.json")
        found = next(filter(None, (sorted(path.glob(pattern)) for pattern in patterns)), [])
        if len(found) != 1:
            holds = " and ".join(file.name for file in found) or "no tokenizer"
            raise InputError(f"TOKENIZER {name} holds {holds}. {_CHOICES}")
        (path,) = found
    files = _pair(path) or [path]
    for file in files:
        if not file.is_file():
            raise InputError(f"TOKENIZER {name} needs {file} too, which is missing. {_CHOICES}")
    return files


def _from_files(name: str, path: Path) -> Tokenizer:
    file, *merges = _locate(name, path)
    folder = file.parent
    try:
        settings = read_settings(folder)
        backend = _read_vocab_and_merges(file, merges[0], settings) if merges else _read_json(file)
        post_processor = choose_post_processor(backend, settings)
        backend.post_processor = None  # a long document is encoded in pieces, and has only one start
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"TOKENIZER {name} cannot be read: {error}. {_CHOICES}") from None

    declared = special_token(settings, "eos_token")
    for token in [declared] if declared else _USUAL_END_TOKENS:
        if backend.token_to_id(token) is not None:
            if backend.token_to_id(token) not in backend.get_added_tokens_decoder():
                backend.add_special_tokens([token])  # as transformers does on loading
            return Tokenizer(name, backend, token, kept_settings(settings, token), post_processor)
    raise InputError(
        f"TOKENIZER {name} has no end-of-document token. "
        f'Name one from its vocabulary as "eos_token" in {folder / "tokenizer_config.json"}.'
    )


def _read_json(file: Path) -> tokenizers.Tokenizer:
    rules = json.loads(file.read_bytes())
    if "model" not in rules:
        raise ValueError(f"{file.name} is not in the format of a tokenizer.json")
    # A file may ask for truncation, padding or random merges. A corpus must get none of them.
    rules.update(truncation=None, padding=None)
    rules["model"].pop("dropout", None)
    return tokenizers.Tokenizer.from_str(json.dumps(rules))


def _read_vocab_and_merges(vocab: Path, merges: Path, settings: Settings) -> tokenizers.Tokenizer:
    """Build GPT-2's byte-level BPE, which is what these two files mean to Megatron and transformers."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocab), str(merges)))
    add_prefix_space = bool(settings.get("add_prefix_space"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = (special_token(settings, key) for key in ("bos_token", "unk_token", "pad_token"))
    backend.add_special_tokens([each for each in special if each and backend.token_to_id(each) is not None])
    return backend


def _on_the_hub(name: str) -> Path:
    # Settings come first, so that another rank never finds a vocabulary in the cache without them.
    files = (*SETTINGS_FILES, TEMPLATE_FILE, "tokenizer.json", "merges.txt", "vocab.json")
    try:
        if found := hub.fetch(name, *files, suffices=lambda file: _has_tokenizer(file.parent)):
            return found.parent
    except hub.Unreachable as error:
        raise InputError(
            f"TOKENIZER {name}: {error}{did_you_mean(name, ['bytes'])} "
            f"To fetch it ahead of time, run `llm-quant prepare DATA --tokenizer {name} --out PREFIX` on a "
            'machine with internet and the same $HF_HOME. A local tokenizer, or "bytes", needs no download.'
        ) from None
    except InputError as error:
        raise InputError(f"TOKENIZER {name}: {error}") from None
    suggestion = did_you_mean(name, ["bytes", "gpt2", GPT2_TOKENIZER])
    raise InputError(f"TOKENIZER {name} is no local path and no tokenizer on the hub.{suggestion} {_CHOICES}")
