"""Where documents start and end."""

import json
import re

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import models, pre_tokenizers, processors

from llm_quant.data import load_tokenizer, open_corpus, prepare, read_tokens
from llm_quant.data.readers.separators import SEPARATORS, split_documents
from llm_quant.data.tokens import encode
from tests.data.conftest import read

ALL = (1, 0, 0)
END = "<|endoftext|>"
WORDS = ["<pad>", "<s>", "</s>", "<turn>", "<unk>", "the", "river", "rose"]


def save_words(folder, template="<s> $A", **settings):
    backend = tokenizers.Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(WORDS[:5])
    backend.post_processor = processors.TemplateProcessing(template, None, [("<s>", 1), ("</s>", 2)])
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return load_tokenizer(str(folder))


def records(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def stream(data, tokenizer):
    return open_corpus(data, tokenizer, ALL).train[:].tolist()


def test_each_document_has_one_start_and_one_end(write, tmp_path):
    tokenizer = save_words(tmp_path / "words")
    data = write(records("the river", "", "<s>rose</s>\n", "the</s>river", f"rose{END}the{END}"))
    assert stream(data, tokenizer) == [1, 5, 6, 2, 1, 7, 2, 1, 5, 2, 6, 2, 1, 7, 2, 1, 5, 2]
    assert read_tokens(write("the\n</s>\nriver\n</s>\n"), tokenizer).tolist() == [1, 5, 2, 1, 6]


def test_a_long_document_has_one_start(write, tmp_path, monkeypatch):
    monkeypatch.setattr(encode, "PIECE_CHARS", 300)
    assert stream(write("the " * 500), save_words(tmp_path / "words")) == [1, *[5] * 500, 2]


def test_the_cache_tells_tokenizers_apart_by_their_start(write, tmp_path):
    data = write(records("the", "rose"))
    assert stream(data, save_words(tmp_path / "a", "$A")) == [5, 2, 7, 2]
    assert stream(data, save_words(tmp_path / "b", "<s> $A </s>")) == [1, 5, 2, 1, 7, 2]
    assert stream(data, save_words(tmp_path / "as_opt", "</s> $A")) == [2, 5, 2, 7, 2]


@pytest.mark.parametrize(
    ("template", "settings", "ids"),
    [
        ("$A", dict(tokenizer_class="LlamaTokenizer", add_bos_token=True), [1, 5]),
        ("$A", dict(tokenizer_class="LlamaTokenizer", add_bos_token=True, add_eos_token=True), [1, 5, 2]),
        ("<s> $A", dict(tokenizer_class="LlamaTokenizer", add_bos_token=False), [5]),
        ("<s> $A", dict(tokenizer_class="PreTrainedTokenizerFast", add_bos_token=False), [1, 5]),
    ],
)
def test_a_saved_tokenizer_adds_what_its_settings_asked_for(template, settings, ids, tmp_path):
    from transformers import AutoTokenizer

    save_words(tmp_path / "words", template, **settings).save(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved")("the").input_ids == ids
    assert load_tokenizer(str(tmp_path / "saved")).start_ids == ids[: ids.index(5)]


def test_separators_end_documents_under_every_tokenizer(write, as_bytes, bpe, tmp_path):
    stories = f"A cat sat.\n{END}\n" * 50
    assert read(write(stories), ALL)[0] == ["A cat sat.\n"] * 50
    assert read(write(f"{END}a{END}{END} b<|end_of_text|>\n\n"), ALL)[0] == ["a", " b"]
    assert stream(write(stories), bpe) == bpe.encode(stories.rstrip())
    assert prepare(write(stories), bpe, tmp_path / "out").documents == 50
    assert read(write(f'end = "{END}"', "a.py"), ALL)[0] == [f'end = "{END}"']


@pytest.mark.parametrize("ending", ["", END, f"{END}\n", END * 2])
def test_a_document_that_ends_in_its_end_token_gets_no_second(ending, write, bpe):
    expected = [*bpe.encode("Rain."), bpe.eos_id]
    assert stream(write(records("Rain." + ending) * 3), bpe) == expected * 3
    assert stream(write("Rain." + ending), bpe) == expected


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["a", " ", "\n", "<|", *SEPARATORS])), st.integers(1, 20))
def test_separators_are_found_however_the_chunks_fall(parts, size):
    text = "".join(["a", *parts])
    chunks = [text[at : at + size] for at in range(0, len(text), size)]
    expected = [part for part in re.split(r"<\|end_?of_?text\|>(?: *\n)?", text) if part.strip()]
    assert list(map("".join, split_documents(chunks, SEPARATORS, None))) == expected
