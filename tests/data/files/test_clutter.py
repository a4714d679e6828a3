"""What a folder holds besides its corpus."""

import gzip
import shutil

import pytest

from llm_quant.cli.main import main
from llm_quant.data import cache as token_cache
from llm_quant.data import open_corpus, prepare, read_tokens
from llm_quant.errors import InputError
from tests.data.conftest import documents, lay_out, read
from tests.train import TEXT, train

ALL = (1, 0, 0)
NOTES = ["LICENSE", "LICENSE-MIT", "licence.txt", "README", "a/readme.txt", "CITATION.cff", "SHA256SUMS"]
METADATA = ["metadata.json", "dataset_infos.json", "a.txt.sha256", "a.txt~", "tokenizer.json", "slurm-1.out"]
SCRIPTS = ["download.sh", "scripts/clean.py", "Makefile", "settings.yaml", "requirements.txt", "get.log"]
OUTPUTS = ["export/config.json", "export/model.safetensors", "wandb/offline-run-1/files/output.txt"]


@pytest.mark.parametrize("clutter", [NOTES, METADATA, SCRIPTS, OUTPUTS], ids=lambda names: names[0])
@pytest.mark.parametrize("corpus", ["a.txt", "a.jsonl", "a.parquet"])
@pytest.mark.parametrize("pattern", ["", "/**/*"])
def test_clutter_is_left_out_and_said_once(pattern, corpus, clutter, as_bytes, tmp_path):
    name = f"{'long ' * 20}{corpus}"
    data = lay_out(tmp_path / "data", [name, *clutter]) + pattern
    trained, _, notices = read(data, ALL)
    assert trained == [name] and notices.count("as no part of a corpus") == 1
    assert documents(read_tokens(data, as_bytes)) == [name]
    assert prepare(data, as_bytes, tmp_path / "out").documents == 1


def test_names_that_only_resemble_clutter_are_read(tmp_path):
    names = ["LICENSES.jsonl", "Notice to Quit.txt", "authors.txt", "license_plates.txt", "wandb/guide.txt"]
    assert read(lay_out(tmp_path, names), ALL)[0] == names


def test_what_is_asked_for_by_name_is_read(as_bytes, tmp_path):
    folder = lay_out(tmp_path / "data", ["a.txt", "a/LICENSE", "b/LICENSE", "get.py"])
    assert read(f"{folder}/a/LICENSE", ALL)[0] == ["a/LICENSE"]
    assert read(f"{folder}/*/LICENSE", ALL)[0] == ["a/LICENSE", "b/LICENSE"]
    assert read(f"{folder}/*.py", ALL)[0] == ["get.py"]
    assert prepare([folder, f"{folder}/get.py"], as_bytes, tmp_path / "out").documents == 2
    with pytest.raises(InputError, match=r"no files to read but .*LICENSE"):
        read(f"{folder}/a")


@pytest.mark.parametrize(
    "names",
    [
        ["a.py", "b.sh"],
        ["a.py", "b.py", "c.c", "n.txt"],
        [f"books/{'long' * 60}.txt", "books/more.jsonl", *(f"code/{index:02}.py" for index in range(21))],
    ],
)
def test_source_code_is_a_corpus_too(names, tmp_path):
    assert read(lay_out(tmp_path, [*names, "LICENSE", "train.log"]), ALL)[0] == names


def test_many_scripts_give_way_to_a_training_split_but_not_to_a_fixture(write, tmp_path):
    code = [f"src/{index:02}.py" for index in range(21)]
    lay_out(tmp_path, code), write("notes" * 100, "notes.txt"), write("few", "train.txt")
    assert read(tmp_path, ALL)[0] == ["notes" * 100, *code, "few"]
    write("many" * 100, "train.txt")
    assert read(tmp_path, ALL)[0] == ["notes" * 100, "many" * 100]


def test_copies_are_read_once(tmp_path):
    folder = lay_out(tmp_path, ["c.jsonl", "c.jsonl.gz", "c.jsonl.zst", "d.txt.gz", "d.txt.xz", "e.txt.gz"])
    (tmp_path / "newest.jsonl").symlink_to("c.jsonl")
    for data in (folder, f"{folder}/*"):
        trained, _, notices = read(data, ALL)
        assert trained == ["c.jsonl", "d.txt", "e.txt"] and notices.count("as copies") == 1


def test_copies_that_differ_are_refused_and_large_ones_are_compared_once(write, tmp_path, monkeypatch):
    monkeypatch.setattr(token_cache, "REMEMBER_ABOVE_BYTES", 0)
    write("one\ntwo", "c.txt"), write(gzip.compress(b"one\ntwo"), "c.txt.gz")
    read(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(token_cache, "read_text", lambda file: map(pytest.fail, ["read again"]))
        assert read(tmp_path, ALL)[0] == ["one\ntwo"]
    write("one\n", "c.txt")
    with pytest.raises(InputError, match=r"c\.txt and .*c\.txt\.gz are named as copies"):
        read(tmp_path)


@pytest.mark.parametrize("place", ["cache", ""])
def test_the_cache_may_lie_inside_the_corpus(place, tmp_path, monkeypatch):
    monkeypatch.setenv("LLM_QUANT_CACHE", str(tmp_path / place))
    lay_out(tmp_path, ["a.txt"])
    assert read(tmp_path, ALL)[0] == read(tmp_path, ALL)[0] == ["a.txt"]


@pytest.mark.slow
@pytest.mark.parametrize("out", ["runs/first", ""])
def test_a_run_resumes_inside_its_corpus(out, as_bytes, tmp_path):
    shutil.copy(TEXT, tmp_path / "book.txt")
    before = {rules: open_corpus(str(tmp_path), as_bytes, rules=rules).fingerprint for rules in (1, 2)}
    settings = dict(DATA=tmp_path, LR_DECAY="constant")
    train(tmp_path / out, settings | dict(MAX_STEPS=2), wandb="offline")
    assert main(["export", str(tmp_path / out), str(tmp_path / "export")]) == 0
    assert train(tmp_path / out, settings | dict(MAX_STEPS=4)).column("step") == [1, 2, 3, 4]
    assert read(f"{tmp_path}/**/*.txt", ALL)[0] == [TEXT.read_text()]
    for rules, fingerprint in before.items():
        assert open_corpus(str(tmp_path), as_bytes, rules=rules).fingerprint == fingerprint


def test_a_sweep_and_a_run_that_is_just_starting_are_left_out(write, tmp_path):
    lay_out(tmp_path, ["a.txt", "sweep/snapshots/notes.txt", "starting/tokenizer/more.txt"])
    write('{"sweep_format": 1}', "sweep/sweep.json"), write("process 7 on node", "starting/.lock")
    assert read(tmp_path, ALL)[0] == ["a.txt"]
