import json
import re
from itertools import groupby

import pytest

from llm_quant.data import load_tokenizer, read_tokens
from llm_quant.data.tokens.marked import COUNTED, ID_BITS
from tests.data.conftest import train_tokenizer

SPECIAL = ["<|open|>", "<|close|>", "<|called|>", "<s>", "[Q]", "[/Q]", "<think>", "</think>"]
OPEN_ANSWER = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
# With a default system prompt and no generation markers, as SmolLM2's.
PLAIN = (
    "{% if messages[0].role != 'system' %}<|open|>system\nBe brief.<|close|>\n{% endif %}"
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>\n{% endfor %}" + OPEN_ANSWER
)
WITH_TOOLS = (
    "{% if tools %}<|open|>tools\n{{ tools | tojson }}<|close|>\n{% endif %}"
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}{{ '<|called|>' if m.tool_calls else '<|close|>' }}\n{% endfor %}" + OPEN_ANSWER
)


def talk(*contents, first="user"):
    roles = ["user", "assistant"] if first == "user" else ["assistant", "user"]
    return [{"role": roles[index % 2], "content": each} for index, each in enumerate(contents)]


def lines(*records):
    return "".join(json.dumps(each) + "\n" for each in records)


def conversations(chats):
    return [chats.conversation(number).tolist() for number in chats.numbers()]


def shown(marked, tokenizer):
    """A conversation's text, with what is counted in «»."""
    parts = [
        (is_counted, tokenizer.decode(token & ID_BITS for token in tokens))
        for is_counted, tokens in groupby(marked, lambda token: bool(token & COUNTED))
    ]
    return "".join(f"«{text}»" if is_counted else text for is_counted, text in parts)


def read(data, tokenizer):
    return [shown(each, tokenizer) for each in conversations(read_tokens(str(data), tokenizer))]


def answers(text):
    return re.findall("«(.*?)»", text, re.DOTALL)


@pytest.fixture(scope="session")
def with_template(tmp_path_factory):
    """Saves a tiny tokenizer with a template, and loads it. Its `name` is its folder."""
    backend = train_tokenizer("gpt2")
    backend.add_special_tokens(SPECIAL)

    def load(template):
        folder = tmp_path_factory.mktemp("tokenizer")
        backend.save(str(folder / "tokenizer.json"))
        settings = dict(tokenizer_class="PreTrainedTokenizerFast", eos_token="<|close|>", bos_token="<s>")
        (folder / "tokenizer_config.json").write_text(json.dumps({**settings, "chat_template": template}))
        return load_tokenizer(str(folder))

    return load


@pytest.fixture(scope="session")
def plain(with_template):
    return with_template(PLAIN)
