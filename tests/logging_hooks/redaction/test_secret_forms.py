"""Secrets are known by name, place and shape, in a config's values, in its text and in messages."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_quant.cli.main import main
from llm_quant.config import load_config
from llm_quant.config.source import run_source
from llm_quant.experiments.sweep.snapshot import Snapshots
from logging_hooks import redact, redaction
from logging_hooks.redaction import holds_secret, redact_source
from tests.logging_hooks.redaction.made_up_secrets import (
    HEX_KEY,
    HOST,
    MARK,
    NAMES,
    ORDINARY,
    SOURCES,
    TEXTS,
    VALUES,
    S,
)
from tests.train import arguments, train, write_config

CONFIGS = [*({"X": each} for each in TEXTS + VALUES), *({name: S} for name in NAMES)]


@pytest.fixture(autouse=True)
def _nothing_remembered(monkeypatch):
    """Or a secret that one test has shown would be hidden in all that follow."""
    monkeypatch.setattr("logging_hooks.redaction.values._remembered", set())


def files_with_secrets(folder):
    return [path for path in folder.rglob("*") if path.is_file() and MARK.encode() in path.read_bytes()]


def test_no_form_is_kept_in_values_or_in_a_saved_file():
    assert [config for config in CONFIGS if MARK in str(redact(config))] == []
    sources = [f"{name} = {value!r}" for config in CONFIGS for name, value in config.items()]
    assert [text for text in sources if MARK in redact_source(text, {})] == []


def test_no_form_is_kept_in_a_message_or_a_command_line():
    messages = [f"DATA = {text!r}: there is no such file." for text in TEXTS] + TEXTS
    assert [text for text in messages if MARK in redaction.scrub(text)] == []
    assert [text for text in TEXTS if not holds_secret([f"--set=X={text}"], {})] == []


def test_forty_hex_digits_are_a_key_unless_they_are_called_a_revision():
    assert redact({"WB": HEX_KEY[::-1], "REVISION": HEX_KEY}) == {"WB": "<redacted>", "REVISION": HEX_KEY}


@pytest.mark.parametrize("name", ["DB_PASS", "OPENAI_KEY", "HF_TOKEN", "password"])
def test_a_secret_name_hides_even_a_plain_word(name):
    assert "swordfish" not in str(redact({name: "swordfish"})) + redact_source(f"{name} = 'swordfish'", {})


def test_a_doubtful_name_hides_a_phrase():
    assert redact({"KEY": "correct-horse-battery"}) == {"KEY": "<redacted>"}


def test_a_copy_of_a_variables_secret_is_hidden_under_any_name(monkeypatch):
    monkeypatch.setenv("DB_PASS", f"{S}/one")
    monkeypatch.setenv("DATABASE_URL", f"postgres://me:{S}two@{HOST}")
    assert MARK not in str(redact({"A": f"{S}/one", "B": f"x-{S}%2Fone", "C": f"{S}two"}))


def test_ordinary_settings_stay():
    assert redact(ORDINARY) == ORDINARY
    source = "".join(f"{name} = {value!r}  # as {name} was\n" for name, value in ORDINARY.items())
    source += 'HF_TOKEN = os.environ["HF_TOKEN"]\nURL = f"https://host.invalid/c?token={HF_TOKEN}"\n'
    assert redact_source(source, ORDINARY) == source
    assert [name for name, value in ORDINARY.items() if holds_secret([f"--set={name}={value}"], {})] == []


@pytest.mark.parametrize(
    "text",
    [
        "--set HF_TOKEN: that is neither a setting nor a name in own.py.",
        'expected KEY=VALUE, as in {"KEY": {"first": 1}}',
        "export HF_TOKEN=$(cat ~/token) WANDB_API_KEY=${KEY}",
        'curl -H "Authorization: Bearer $HF_TOKEN"',
        "Loss is in nats per token: mean ± deviation. It loses most in the forward pass: try",
        "--signal=B:USR1@120",
        "W&B: no API key, so recording offline. See http://127.0.0.1:8080/team/llm-quant/runs/0a1b2c3d4e5f",
    ],
)
def test_ordinary_messages_and_references_to_secrets_stay(text):
    assert redaction.scrub(text) == text


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    st.lists(
        st.sampled_from([*TEXTS[::3], *" \n'\"=:@/?&", "<redacted>", "token", "://", HEX_KEY]), max_size=8
    )
)
def test_redacting_again_changes_nothing(pieces):
    once = redact({"X": "".join(pieces), "Y": pieces, "Z": {"".join(pieces): 1}})
    assert redact(once) == once


@pytest.mark.full
@pytest.mark.parametrize(
    "unit", ["a", "a://b:", "a:/x?", "key=", "token: ", "?a=", "eyJ", "sk-", "a:b ", "Aa1/", "'"]
)
def test_a_long_text_takes_no_quadratic_time(unit):
    """At this length, quadratic time would be hours."""
    assert redaction.scrub(unit * (2_000_000 // len(unit)) + " password=x").endswith("<redacted>")


@pytest.mark.parametrize("source", SOURCES, ids=range(len(SOURCES)))
def test_a_snapshot_holds_no_secret_and_runs_with_the_real_values(tmp_path, monkeypatch, source):
    config, snapshots = write_config(tmp_path, source), Snapshots()
    values = load_config(config).values
    assert MARK not in str(redact(values)) + redact_source(source, values)
    snapshot = snapshots.take(config, [])
    snapshots.write(tmp_path / "out")
    assert files_with_secrets(tmp_path / "out") == []
    for name, value in snapshots.secrets.items():
        monkeypatch.setenv(name, value)
    assert run_source(tmp_path / "out" / snapshot, []).values["X"] == values["X"]


@pytest.mark.parametrize(
    "line",
    [
        f"DATA = 'https://me:{S}@{HOST}/c.jsonl'",
        f"BATCH_SIZE = 'https://{HOST}/c?sig={S}'",
        f"_TOKEN = '{S}'\nBATCH_SIZE = _TOKEN",
        f"API_KEY = '{S}'\nint(API_KEY)",
    ],
)
def test_an_error_repeats_no_secret(tmp_path, capsys, line):
    assert main(["train", f"--config={write_config(tmp_path, line)}", f"--out={tmp_path / 'run'}"]) == 2
    printed = "".join(capsys.readouterr())
    assert MARK not in printed and "<redacted>" in printed


def every_form(folder):
    lines = [f"X{index} = {value!r}" for index, value in enumerate(TEXTS + VALUES)]
    # Each its own secret, so that finding one hides no other.
    lines += [f"{name} = {S!r}" for name in NAMES]
    return write_config(folder, "\n".join(line.replace(S, f"{MARK}mark{i}z") for i, line in enumerate(lines)))


@pytest.mark.slow
def test_a_run_stores_and_prints_no_secret(tmp_path, monkeypatch, capfd):
    settings = {"MAX_STEPS": 2, "TENSORBOARD": True}
    config = every_form(tmp_path)
    monkeypatch.setattr("sys.argv", [*arguments(tmp_path / "run"), f"--set=URL=https://{HOST}?sig={S}"])
    run = train(tmp_path / "run", settings, config=config, wandb="offline")
    assert run.checkpoints and list(run.path.glob("wandb/*/files/own.py"))
    assert files_with_secrets(run.path) == [] and MARK not in "".join(capfd.readouterr())


@pytest.mark.slow
def test_a_sweep_stores_and_prints_no_secret(tmp_path, capfd):
    flags = ["--slurm", "--dry-run", f"--out={tmp_path / 'out'}", f"--set=DATA={__file__}"]
    assert main(["sweep", str(every_form(tmp_path)), *flags]) == 0
    assert list(tmp_path.glob("out/snapshots/*/own.py"))
    assert files_with_secrets(tmp_path / "out") == [] and MARK not in "".join(capfd.readouterr())
