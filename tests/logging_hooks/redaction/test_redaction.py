import enum
import json
import math
from pathlib import Path

import pytest
import torch

from logging_hooks import redact
from logging_hooks.redaction import REDACTED, holds_secret, redact_source

SECRET = "s3cret-value"


@pytest.mark.parametrize(
    "name",
    [
        *("WANDB_API_KEY", "apiKey", "HF_TOKEN", "token", "AWS_SECRET_ACCESS_KEY", "db_password", "SECRETS"),
        *("OPENAI_KEY", "HF_TOKEN_READ", "HFTOKEN", "hf_auth", "SLACK_WEBHOOK"),
    ],
)
def test_secret_names_at_any_depth(name):
    assert redact({name: 1234, "hooks": [{name: "x"}]}) == {name: REDACTED, "hooks": [{name: REDACTED}]}


@pytest.mark.parametrize(
    "name", ["TOKENIZER", "MAX_TOKENS", "flops_per_token", "eos_token", "TEXT_KEY", "HF_TOKENIZER"]
)
def test_ordinary_names(name):
    assert redact({name: "kept"}) == {name: "kept"}


def test_a_fraction_is_no_secret():
    assert redact({"trade-secrets": 0.3, "code": 0.7}) == {"trade-secrets": 0.3, "code": 0.7}


def test_secrets_inside_other_values(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "from-the-environment")
    config = {
        "HF_TOKEN": SECRET,
        "header": f"Bearer {SECRET}",
        "key": "from-the-environment",
        "url": "https://me:pw@example.org/a",
    }
    assert list(redact(config).values()) == [
        REDACTED,
        f"Bearer {REDACTED}",
        REDACTED,
        f"https://me:{REDACTED}@example.org/a",
    ]


def test_any_config_becomes_strict_json():
    config = {
        "model": dict(type=torch.nn.Linear, dtype=torch.bfloat16, activation=math.tanh),
        "others": (enum.Enum("Mode", "NAIVE").NAIVE, Path("a/b"), {2, 1}, math.inf, object(), None, True),
    }
    assert json.loads(json.dumps(redact(config), allow_nan=False)) == {
        "model": {"type": "Linear", "dtype": "torch.bfloat16", "activation": "tanh"},
        "others": ["Mode.NAIVE", "a/b", [1, 2], "inf", "object", None, True],
    }


@pytest.mark.parametrize(
    "line",
    [
        "HF_TOKEN = '%s'",
        "HF_TOKEN: str = (\n    'é'\n    '%s'\n)",
        "name = 'é'; PASSWORD = '''\n%s'''",
        "USER, PASSWORD = 'me', '%s'",
        "hub = dict(name='é', api_key='%s')",
        "hub = {'api_key': '%s', **{}}",
        "os.environ['WANDB_API_KEY'] = '%s'",
        "os.environ.setdefault('HF_TOKEN', '%s')",
        "HF_TOKEN = os.environ.get('HF_TOKEN', '%s')",
        "wandb.login(key='%s', relogin=True)",
        "login('%s')",
        "URL = 'https://%s-of-a-host@example.org'",
        "# HF_TOKEN = '%s'",
        "X = 1  # old password: %s",
    ],
)
def test_a_config_file_loses_its_secrets_and_nothing_else(line):
    before, after = "TOKENIZER = 'gpt2'  # née BPE\n", "\nMAX_TOKENS = 5\n"
    text = redact_source(before + line % SECRET + after, {})
    assert SECRET not in text and REDACTED in text
    assert text.startswith(before) and text.endswith(after)
    compile(text, "config", "exec")


def test_a_secret_that_a_file_first_gave_another_name():
    assert SECRET not in redact_source(f"key = '{SECRET}'\nHF_TOKEN = key\n", {"HF_TOKEN": SECRET})


def test_command_lines():
    assert holds_secret(["--set", "HF_TOKEN=x"], {}) and holds_secret(["--api-key", "x"], {})
    assert holds_secret(["--login", SECRET], {"HF_TOKEN": SECRET})
    assert not holds_secret(["--set", "TOKENIZER=bytes", "--out", "secret-project"], {})
