import io
import os
from pathlib import Path

import numpy as np
import pytest

from llm_quant.cli.main import main
from llm_quant.data import open_corpus, prepare, progress, read_tokens
from llm_quant.data.files.find import standard_library
from llm_quant.errors import InputError
from llm_quant.notices import held_back


def sizes(corpus):
    """Of the training tokens, the validation tokens and the unused rest."""
    train, validation = len(corpus.train), len(corpus.validation)
    return train, validation, len(corpus.train.whole()) - train - validation


def test_documents_are_packed_with_an_end_id_after_each(bpe, write):
    data = write('{"text": "the cat"}\n{"text": "then"}\n')
    packed = [*bpe.encode("the cat"), bpe.eos_id, *bpe.encode("then"), bpe.eos_id]
    corpus = open_corpus(data, bpe, (2, 1, 1))
    used = np.concatenate([corpus.train[:], corpus.validation[:]]).tolist()
    assert corpus.train.whole()[:].tolist() == packed and used == packed[: round(0.75 * len(packed))]
    assert read_tokens(data, bpe).tolist() == packed[:-1]


@pytest.mark.parametrize(
    ("split", "expected"),
    [(None, (990, 10, 0)), ((949, 50, 1), (949, 50, 1)), ((0.7, 0.2, 0.1), (700, 200, 100))],
)
def test_split_is_in_shares_of_the_tokens(split, expected, as_bytes, write):
    assert sizes(open_corpus(write("x" * 999), as_bytes, split)) == expected


def test_the_fingerprint_follows_the_tokens_and_the_split(as_bytes, write, tmp_path):
    def fingerprint(data, split=None):
        return open_corpus(data, as_bytes, split).fingerprint

    data = write("one\ntwo")
    prepare(data, as_bytes, tmp_path / "out")
    assert fingerprint(data) == fingerprint(write("one\r\ntwo", "twin")) == fingerprint(str(tmp_path / "out"))
    assert len({fingerprint(data), fingerprint(data, (1, 1, 0)), fingerprint(write("one\ntoo", "b"))}) == 3


def test_folders_and_globs_are_read_in_order_of_name(as_bytes, write, tmp_path):
    for name in ("c/d.txt", "b.txt", "a.md", ".hidden", ".git/e.txt", "README.md"):
        write(Path(name).name[0], f"my [données]/{name}")
    assert as_bytes.decode(read_tokens(str(tmp_path / "my [données]"), as_bytes)) == "a\0b\0d"
    assert as_bytes.decode(read_tokens(str(tmp_path / "my*/**/*.txt"), as_bytes)) == "b\0d"
    assert as_bytes.decode(read_tokens(str(tmp_path / "my [données]/**/*.txt"), as_bytes)) == "b\0d"


def test_the_command_takes_a_glob_that_the_shell_expanded(as_bytes, write, tmp_path, capsys):
    names = write("b", "b.txt"), write('{"text": "a"}', "a.jsonl"), str(tmp_path / "*.txt")
    assert main(["prepare", *names, "--tokenizer=bytes", f"--out={tmp_path}/out"]) == 0
    assert "b.txt and 2 more (2 files)" in capsys.readouterr().err
    assert as_bytes.decode(read_tokens(f"{tmp_path}/out", as_bytes)) == "b\0a"


def test_data_that_names_no_corpus_is_refused(as_bytes, write, tmp_path):
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    write("text", "mixed/a.txt")
    write("", "mixed/a.bin")
    for data, message in [
        ("", "DATA is empty"),
        (write("text", "story.txt").replace("story", "stroy"), "Did you mean story.txt"),
        (tmp_path / "nowhere/*.jsonl", "matches no file"),
        (tmp_path / "empty", "no files"),
        (tmp_path / "pipe", "is a pipe"),
        (tmp_path / "mixed", "among other files"),
        (write("", "nothing"), "holds no text"),
        (write('{"text": ""}', "blank"), "holds no text"),
    ]:
        with pytest.raises(InputError, match=message):
            open_corpus(str(data), as_bytes)


def test_the_built_in_corpus_is_split_by_file_unless_told_otherwise(as_bytes):
    train_files, validation_files = standard_library()
    corpus = open_corpus(None, as_bytes, rules=2)  # which cut no copies from the validation text
    assert not set(train_files) & set(validation_files)
    assert 3e6 < len(corpus.train) < 7e6 and len(corpus.validation) > 1e5 and not sizes(corpus)[2]
    held_out = b"".join(file.read_bytes().replace(b"\r\n", b"\n") + b"\0" for file in validation_files)
    assert corpus.validation[:].astype(np.uint8).tobytes() == held_out
    assert sizes(open_corpus(None, as_bytes, (2, 1, 1), rules=2))[2] == pytest.approx(
        sum(sizes(corpus)) / 4, abs=1
    )


def test_a_failed_prepare_leaves_the_earlier_output_alone(as_bytes, write, tmp_path):
    prefix = tmp_path / "out/corpus"
    prepare(write("first"), as_bytes, prefix)
    with pytest.raises(InputError, match="line 2"):
        prepare(write('{"text": "a"}\n{"text": 1}\n'), as_bytes, prefix)
    assert sorted(each.name for each in prefix.parent.iterdir()) == ["corpus.bin", "corpus.idx"]
    assert as_bytes.decode(read_tokens(str(prefix), as_bytes)) == "first"


def test_prepare_counts_what_it_is_told_to_skip(as_bytes, write, tmp_path):
    data = write('{"text": "a"}\n{"text": null}\n{"te')
    with held_back() as notices:
        done = prepare(data, as_bytes, tmp_path / "out", skip_bad_records=True)
    assert done.documents == 1
    assert "skipped: 2" in notices[-1]


def test_the_command_takes_a_field_and_reports_progress(as_bytes, write, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "PROGRESS_SECONDS", 0)
    data = write('{"body": "ab"}\n{"body": "c"}\n')
    command = ["prepare", data, "--tokenizer=bytes", f"--out={tmp_path}/out"]
    assert main(command) == 2
    assert main([*command, "--text-field=body"]) == 0
    printed = "".join(capsys.readouterr())
    assert f"{data}, line 1" in printed and "--text-field" in printed and "3 tokens so far" in printed
    assert as_bytes.decode(read_tokens(f"{tmp_path}/out", as_bytes)) == "ab\0c"


@pytest.mark.parametrize(
    ("encoding", "name", "shown"), [("ascii", "é", rb"\xe9"), ("utf-8", "\udce9", rb"\udce9")]
)
def test_a_path_that_the_locale_cannot_spell_is_printed(encoding, name, shown, write, tmp_path, monkeypatch):
    printed = io.BytesIO()
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(printed, encoding, write_through=True))
    assert main(["prepare", write("a", f"{name}.txt"), "--tokenizer=bytes", f"--out={tmp_path}/{name}"]) == 0
    assert shown + b".bin" in printed.getvalue()


def test_prepare_never_overwrites_its_input(as_bytes, write, tmp_path):
    data = write("precious", "c.bin")
    (tmp_path / "link.txt").symlink_to(data)
    for name in (data, str(tmp_path / "link.txt")):
        with pytest.raises(InputError, match=r"c\.bin"):
            prepare(name, as_bytes, tmp_path / "c")
    assert Path(data).read_text() == "precious"


@pytest.mark.parametrize(
    "there",
    [
        {"train.bin": b"\x01\x02" * 100},  # as nanoGPT writes it
        {"train.bin": b"t\0e\0x\0t\0\0\0and more"},
        {"train.bin": b""},
        {"train.idx": b"a book's index"},
        {"train.bin": b"t\0e\0x\0t\0\0\0", "train.idx": b"another index"},
    ],
)
@pytest.mark.parametrize("out", ["train", "train.bin"])
def test_prepare_overwrites_no_file_of_anothers(there, out, write, tmp_path, capsys):
    for name, content in there.items():
        write(content, f"out/{name}")
    assert main(["prepare", write("text"), "--tokenizer=bytes", f"--out={tmp_path}/out/{out}"]) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()} == there


def test_prepare_repeats_itself_but_replaces_no_other_corpus(as_bytes, write, tmp_path):
    write("first", "data/a.txt")
    data, prefix = str(tmp_path / "data"), tmp_path / "data/tokens"
    done = prepare(data, as_bytes, prefix)
    assert prepare(data, as_bytes, prefix) == done
    done.idx_path.unlink()  # as a kill between the two renames leaves it
    assert prepare(data, as_bytes, prefix) == done
    # Refused at the first difference, before the bad record far behind it is reached.
    other = write('{"text": "second"}\n' * 20_000 + "{bad", "other.jsonl")
    with pytest.raises(InputError, match=r"first remove .*tokens\.bin and .*tokens\.idx"):
        prepare(other, as_bytes, prefix)
    assert as_bytes.decode(read_tokens(str(prefix), as_bytes)) == "first"


def test_prepare_names_an_output_it_cannot_write(as_bytes, write):
    data = write("text")
    with pytest.raises(InputError, match=r"--out .* cannot be written"):
        prepare(data, as_bytes, Path(data, "under-a-file"))
