"""A tokenizer as llama.cpp's metadata, and back.

llama.cpp does not read a tokenizer.json. It has a few tokenizers of its own, chosen by name, and a wrong name
gives other ids in silence. So the name comes from the rules themselves, and other rules are refused.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from llm_quant.data import Tokenizer, load_tokenizer
from llm_quant.data.tokens.tokenizer import ByteTokenizer, Settings
from llm_quant.errors import InputError

_KEYS = gguf.Keys.Tokenizer
_RULES_FILE, _SETTINGS_FILE = "tokenizer.json", "tokenizer_config.json"

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UP_TO_THREE, _SINGLY = (_WORDS.replace("DIGITS", digits) for digits in (r"\p{N}{1,3}", r"\p{N}"))
# llama.cpp's names, by a tokenizer's steps and by whether a word in its vocabulary skips the merges.
BYTE_LEVEL = {
    (("gpt2 words, bytes",), False): "gpt-2",
    (("digits", "gpt2 words, bytes"), False): "smollm",
    ((_UP_TO_THREE, "bytes"), True): "llama-bpe",
    ((_UP_TO_THREE, "bytes"), False): "dbrx",
    ((_SINGLY, "bytes"), False): "qwen2",
}
# SentencePiece's steps, and whether they put a space before the text.
_SENTENCEPIECE = {
    ("prefix", "spaces"): True,
    ("spaces",): False,
    ("metaspace always",): True,
    ("metaspace first",): True,
    ("metaspace never",): False,
}
_BYTE_PIECES = [f"<0x{byte:02X}>" for byte in range(256)]
_IDLE_MERGE = "ÿÿ ÿÿ"  # llama.cpp wants at least one, and nothing makes these parts


class Vocabulary:
    """A tokenizer in llama.cpp's terms, for a model with `size` ids. One that it lacks is refused."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokenizer = tokenizer
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save(folder)
            self.rules = json.loads(Path(folder, _RULES_FILE).read_bytes())
            self.settings = json.loads(Path(folder, _SETTINGS_FILE).read_bytes())
        self.tokens = [f"[PAD{index}]" for index in range(size)]
        self.types = [TokenType.UNUSED] * size
        self.pre = "default"
        self.scores: list[float] | None = None  # only SentencePiece has them
        self.steps = (*_steps(self.rules["normalizer"]), *_steps(self.rules["pre_tokenizer"]))
        if len(tokenizer.start_ids) > 1:
            raise self._refusal(f"starts a text with {len(tokenizer.start_ids)} tokens")
        try:
            json.dumps(self.settings.get("chat_template"), ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"its chat template holds the lone surrogate {error.object[error.start]!a}, which UTF-8 "
                "cannot. Take that out of chat_template in its tokenizer_config.json."
            ) from None
        if isinstance(tokenizer, ByteTokenizer):
            self._take_bytes()
        else:
            self._take_bpe(self.rules["model"])

    def _refusal(self, reason: str) -> InputError:
        return InputError(
            f'its tokenizer {reason}, so llama.cpp would give other ids. GGUF takes "bytes", and tokenizers '
            "like those of GPT-2, GPT-NeoX, SmolLM2, Llama 2, Llama 3 and Qwen."
        )

    def _take_bytes(self) -> None:
        """Write it as a byte-level BPE with no merges. As SentencePiece, it would take "▁" for a space."""
        self.pre, self.merges = "gpt-2", [_IDLE_MERGE]
        for byte, letter in gguf.vocab.bytes_to_unicode().items():
            self.tokens[byte], self.types[byte] = letter, TokenType.NORMAL
        # The end must print as nothing. As a control token, it would match the letter that stands for it.
        self.types[self.tokenizer.eos_id] = TokenType.UNUSED

    def _take_bpe(self, model: Settings) -> None:
        if model["type"] != "BPE":
            raise self._refusal(f"is a {model['type']} model")
        if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
            raise self._refusal("marks the parts of a word")
        if any(" " in left + right for left, right in model["merges"]):
            raise self._refusal("merges unescaped spaces")
        self.merges = [" ".join(pair) for pair in model["merges"]] or [_IDLE_MERGE]
        for token, index in model["vocab"].items():
            self.tokens[index], self.types[index] = token, TokenType.NORMAL
        for added in self.rules["added_tokens"]:
            self.tokens[added["id"]] = added["content"]
            self.types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        if name := BYTE_LEVEL.get((self.steps, model["ignore_merges"])):
            self.pre = name
            if model["unk_token"] and not model["vocab"].keys() >= {*gguf.vocab.bytes_to_unicode().values()}:
                raise self._refusal("gives its unknown token for some bytes")
        elif self.steps in _SENTENCEPIECE and not model["ignore_merges"]:
            self._take_sentencepiece(model)
        else:
            raise self._refusal(
                f"splits text by rules that llama.cpp lacks ({'; '.join(self.steps) or 'none'})"
            )

    def _take_sentencepiece(self, model: Settings) -> None:
        """Score each token by its first merge. llama.cpp joins any two that spell a token, best first."""
        vocab = model["vocab"]
        if not model["byte_fallback"] or not all(piece in vocab for piece in _BYTE_PIECES):
            raise self._refusal("has no token for some bytes")
        for piece in _BYTE_PIECES:
            self.types[vocab[piece]] = TokenType.BYTE
        merges = set(self.merges)
        for token, index in vocab.items():
            for cut in range(1, len(token) if self.types[index] == TokenType.NORMAL else 0):
                left, right = token[:cut], token[cut:]
                if left in vocab and right in vocab and f"{left} {right}" not in merges:
                    raise self._refusal(f"has {token!r}, yet does not merge {left!r} and {right!r}")
        self.scores = [0.0] * len(self.tokens)
        for rank, (left, right) in reversed(list(enumerate(model["merges"]))):
            self.scores[vocab[left + right]] = -1.0 - rank

    def differences(self) -> list[str]:
        """Say where llama.cpp will depart from this tokenizer, whoever converts it."""
        found = []
        if self.steps in (("metaspace always",), ("metaspace first",)):
            found.append(
                "llama.cpp puts a space before each text and after each special token, where this tokenizer "
                "does not always."
            )
        if '"NFC"' in json.dumps(self.rules["normalizer"]):
            found.append("llama.cpp does not normalize text to NFC, so decomposed accents get other ids.")
        options = ("lstrip", "rstrip", "single_word")
        if odd := [each["content"] for each in self.rules["added_tokens"] if any(map(each.get, options))]:
            found.append(f"llama.cpp ignores lstrip, rstrip and single_word, which {odd[0]!r} has.")
        if beyond := self._other_stops()[2:]:
            found.append(f"GGUF names three ids that end a sample, so it leaves out {beyond}.")
        return found

    def _other_stops(self) -> list[int]:
        return [index for index in self.tokenizer.stop_ids if index != self.tokenizer.eos_id]

    def describe(self, writer: gguf.GGUFWriter) -> None:
        tokenizer = self.tokenizer
        writer.add_tokenizer_model("gpt2" if self.scores is None else "llama")
        writer.add_tokenizer_pre(self.pre)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        writer.add_token_merges(self.merges)  # of SentencePiece, only we read them
        if self.scores is not None:
            writer.add_token_scores(self.scores)
            writer.add_add_space_prefix(_SENTENCEPIECE[self.steps])
        starts = (*tokenizer.start_ids, tokenizer.special_id("bos_token"), tokenizer.eos_id)
        writer.add_bos_token_id(next(index for index in starts if index is not None))
        writer.add_eos_token_id(tokenizer.eos_id)
        for add, stop in zip(
            (writer.add_eot_token_id, writer.add_eom_token_id), self._other_stops(), strict=False
        ):
            add(stop)
        for role, add in (("unk_token", writer.add_unk_token_id), ("pad_token", writer.add_pad_token_id)):
            if (index := tokenizer.special_id(role)) is not None:
                add(index)
        writer.add_add_bos_token(bool(tokenizer.start_ids))
        writer.add_add_eos_token(False)  # a prompt goes on
        for setting, add_setting in (
            ("temperature", writer.add_sampling_temp),
            ("top_p", writer.add_sampling_top_p),
            ("top_k", lambda count: writer.add_sampling_top_k(int(count))),
            ("repetition_penalty", writer.add_sampling_penalty_repeat),
        ):
            if (value := tokenizer.generation.get(setting)) is not None:
                add_setting(value)
        if template := self.settings.get("chat_template"):
            if isinstance(template, dict):  # transformers takes several in this form too
                template = [{"name": name, "template": text} for name, text in template.items()]
            writer.add_chat_template(template)

    def remainder(self) -> Settings:
        """Return what `read_tokenizer` needs beside llama.cpp's keys."""
        about = {"rules": self.rules, "settings": self.settings, "generation": self.tokenizer.generation}
        if isinstance(self.tokenizer, ByteTokenizer):
            return about
        model = dict(self.rules["model"])
        vocab, _ = model.pop("vocab"), model.pop("merges")
        only_added = [each["id"] for each in self.rules["added_tokens"] if each["content"] not in vocab]
        return about | {"rules": {**self.rules, "model": model}, "only_added": only_added}


def _steps(rule: Settings | None) -> list[str]:
    """Name the steps of a normalizer or pre-tokenizer. A split is named by its pattern."""
    match rule:
        case None | {"type": "NFC"}:  # nearly all text is in NFC already
            return []
        case {"normalizers": parts} | {"pretokenizers": parts}:
            return [step for part in parts for step in _steps(part)]
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return ["gpt2 words, bytes" if splits else "bytes"]
        case {"type": "Digits", "individual_digits": True}:
            return ["digits"]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern]
        case {"type": "Prepend", "prepend": "▁"}:
            return ["prefix"]
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return ["spaces"]
        case {"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}:
            return [f"metaspace {scheme}"]
    return [json.dumps(rule, ensure_ascii=False)[:100]]


def token_ids(metadata: dict[str, Any]) -> dict[str, int]:
    tokens = enumerate(zip(metadata[_KEYS.LIST], metadata[_KEYS.TOKEN_TYPE], strict=True))
    return {token: index for index, (token, kind) in tokens if kind != TokenType.UNUSED}


def read_tokenizer(name: str, metadata: dict[str, Any], remainder: Settings) -> Tokenizer:
    rules = remainder["rules"]
    if "vocab" not in rules["model"]:
        only_added = set(remainder["only_added"])
        vocab = {token: index for token, index in token_ids(metadata).items() if index not in only_added}
        merges = [] if metadata[_KEYS.MERGES] == [_IDLE_MERGE] else metadata[_KEYS.MERGES]
        rules = {**rules, "model": {**rules["model"], "vocab": vocab, "merges": merges}}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _RULES_FILE).write_text(json.dumps(rules))
        Path(folder, _SETTINGS_FILE).write_text(json.dumps(remainder["settings"]))
        try:
            tokenizer = load_tokenizer(folder)
        except InputError:
            raise InputError("its tokenizer is damaged. Copy or export it again.") from None
    if not isinstance(tokenizer, ByteTokenizer):
        tokenizer.name = name
    return tokenizer.with_generation(remainder["generation"])
