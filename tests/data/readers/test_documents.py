import bz2
import gzip
import json
import lzma
from pathlib import Path

import pytest
import zstandard

from llm_quant.data.readers import documents
from llm_quant.errors import InputError
from logging_hooks import text

TEXTS = ["one\ntwo", 'naïve "🙂" \\ \u2028 \x85', "cr\r\nkept", *(f"filler {n} " * 9 for n in range(60))]
RECORDS = [{"id": n, "ok": True, "text": each, "meta": {"text": None}} for n, each in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
GOOD = '{"text": "a"}\n'
SKIPPED_FRAME = b"\x50\x2a\x4d\x18\x04\0\0\0size"  # as pzstd writes them

SAVED_AS = {
    "utf-8": str.encode,
    "bom": lambda s: s.encode("utf-8-sig"),
    "crlf": lambda s: s.replace("\n", "\r\n").encode(),
    "utf-16": lambda s: s.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda s: f"\ufeff{s}".encode("utf-16-be"),
    "utf-32": lambda s: s.encode("utf-32"),
    "gzip": lambda s: gzip.compress(s.encode("utf-16")),
    "zstd": lambda s: zstandard.compress(s.encode("utf-8-sig")),
    "zstd in frames": lambda s: b"".join(
        SKIPPED_FRAME + zstandard.compress(x.encode()) for x in (s[:9], s[9:])
    ),
    "bzip2": lambda s: bz2.compress(s.encode()),
    "xz": lambda s: lzma.compress(s.encode()),
}
LAID_OUT_AS = {
    "blank lines": "\n \n" + LINES.replace("\n", "\n\n"),
    "no final newline": LINES.rstrip("\n"),
    "no newlines": LINES.replace("\n", ""),
    "joined files with marks": LINES.replace("\n", "\n\ufeff"),
    "capitals": LINES.replace('"text"', '"Text"'),
    "all capitals": LINES.replace('"text"', '"TEXT"'),
    "array": json.dumps(RECORDS),
    "pretty array": json.dumps(RECORDS, indent=2),
    "pretty objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
}


@pytest.fixture(autouse=True, params=[7, text.PIECE_BYTES], ids=["tiny chunks", "usual chunks"])
def _chunk_size(request, monkeypatch):
    monkeypatch.setattr(text, "PIECE_BYTES", request.param)
    monkeypatch.setattr("llm_quant.data.readers.text.HEAD_CHARS", 1024)


def read(path, on_bad_record=None):
    return ["".join(chunks) for chunks in documents.read_documents(Path(path), on_bad_record)]


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_how_a_file_was_saved_does_not_matter(save, write):
    plain = "  naïve 🙂 \n\n lone\rreturn\t\n" * 500 + "\r"
    assert read(write(save(plain))) == [plain]
    assert read(write(save(LINES))) == TEXTS
    assert read(write(save(LAID_OUT_AS["pretty array"]))) == TEXTS


@pytest.mark.parametrize("content", LAID_OUT_AS.values(), ids=LAID_OUT_AS)
def test_how_json_is_laid_out_does_not_matter(content, write):
    assert read(write(content, "corpus.txt")) == TEXTS


def test_a_long_record_may_be_cut_anywhere_by_the_chunks(write):
    for shift in range(14):
        long = "x" * shift + "🙂\n" * 1000
        assert read(write(json.dumps({"n": [True, -1.5e-3] * 70, "text": long}))) == [long]


@pytest.mark.parametrize(
    "content",
    [
        "[Enter HAMLET]\nTo be.",
        "[1] Smith, 1999.\n[2] Jones, 2001.\n",
        "{{Infobox}}\nA town.",
        "{\\rtf1 hello}",
        "{ return 0; }\n",
        '"Well," she said.\n',
        '{"text": "hi"} is what a record looks like.\n',
        '{"title": "Front matter"}\n\nThe story starts.\n',
        '{"key": value} is how a dict is written.\n',
        'A record:\n{"text": "hi"}\nThat was one.\n',
    ],
)
def test_prose_that_starts_like_json_is_prose(content, write):
    assert read(write(content)) == [content]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"content": "a"}\n', r'line 1: .*no "text" field \(it has "content"\)'),
        (LINES * 2 + '{"text": null}\n', f'line {2 * len(TEXTS) + 1}: "text" is null'),
        (GOOD + '{"text": ["a", "b"]}', r"line 2: .text. is \['a', 'b'\], not a string"),
        (GOOD + "\n[1, 2]\n", "line 3: the record is not a JSON object"),
        (GOOD + "some words\n" + GOOD, "line 2: .*not valid JSON"),
        (GOOD + '{"text": "cut', "line 2: the record is cut off"),
        (GOOD + '{"text": "a"\n' + GOOD, "line 2: the record is cut off"),
        ('xt": "cut"}\n' + GOOD * 3, "line 1: .*not valid JSON"),
        ("{'text': 'a'}\n", "line 1: .*double quotes"),
        ("[\n" + GOOD, "line 3: the array is cut off"),
        (GOOD + '{"text": "\\ud83d"}', "line 2: .*surrogate"),
        ('{"Text": "a", "TEXT": "b"}', "line 1: .*letter cases"),
        ('{"text": ' + "[" * 100_000, "line 1: .*nested too deeply"),
        (b"fine\n" * 2000 + "café au lait".encode("latin-1"), "line 2001: byte 0xe9 is not valid UTF-8"),
        ("Привет, мир. ".encode("utf-16-le") * 9, "unclear encoding"),
        *(
            (GOOD.encode(name), "without a byte-order mark")
            for name in ("utf-16-le", "utf-16-be", "utf-32-le")
        ),
        (zstandard.compress(GOOD.encode()) + b"\x28\xb5\x2f\xfd" + b"junk" * 9, "cut off or damaged"),
        (gzip.compress(LINES.encode())[:-20], "cut off or damaged"),
        (zstandard.compress(LINES.encode())[:-20], "cut off or damaged"),
        (b"\x28\xb5\x2f\xfd" + b"junk" * 9, "cut off or damaged"),
        (gzip.compress(gzip.compress(b"text")), "compressed twice"),
        (gzip.compress(b"PAR1\x15...."), "compressed Parquet"),
    ],
    ids=lambda value: "" if len(value) > 60 or isinstance(value, bytes) else None,
)
def test_bad_input_is_named_with_its_file_and_line(content, message, write):
    path = write(content)
    with pytest.raises(InputError, match=message) as error:
        read(path)
    assert str(error.value).startswith(path)


def test_another_field_can_be_named(write):
    path = Path(write('{"text": "no", "Content": "a"}\n{"content": "b"}'))
    assert list(documents.read_documents(path, field="content")) == [["a"], ["b"]]


def test_the_name_breaks_a_tie(write):
    assert read(write('["a", "b"]', "list.txt")) == ['["a", "b"]']
    assert read(write("\n", "shard.jsonl")) == []
    assert read(write("[Enter HAMLET]", "play.json")) == ["[Enter HAMLET]"]
    with pytest.raises(InputError, match="not a JSON object"):
        read(write('["a", "b"]', "list.json"))
    with pytest.raises(InputError, match=r"line 1: .*not valid JSON"):
        read(write("// exported today\n" + json.dumps(RECORDS, indent=2), "pretty.JSON"))


@pytest.mark.parametrize("name", ["shard.jsonl", "shard.NDJSON", "shard.json"])
@pytest.mark.parametrize("content", ["null\nnull\n", "<html><body>403 Forbidden</body></html>"])
def test_a_shard_with_no_object_in_it_is_not_taken_for_text(write, name, content):
    with pytest.raises(InputError, match=f"{name}, line 1"):
        read(write(content, name))


def test_skipping_never_reads_the_inside_of_a_broken_record(write):
    path = write('{"text": "a" oops,\n "refs": [\n  {"text": "inner"}\n ]\n}\n{"text": "b"}')
    with pytest.raises(InputError, match="line 1"):
        list(documents.read_documents(Path(path), on_bad_record=lambda place: None))


def test_a_record_past_the_limit_is_refused(write, monkeypatch):
    monkeypatch.setattr(documents, "MAX_RECORD_CHARS", 5000)
    with pytest.raises(InputError, match="line 2: the record is longer than 5,000"):
        read(write(GOOD + json.dumps({"text": "x" * 400_000})))


def test_a_record_of_too_many_values_is_refused_but_not_for_its_commas(write, monkeypatch):
    monkeypatch.setattr(documents, "MAX_RECORD_VALUES", 1000)
    commas = '\\",[' * 100_000
    assert read(write(json.dumps({"path": "C:\\", "text": commas}))) == [commas]
    with pytest.raises(InputError, match="line 2: the record holds over 1,000 values"):
        read(write(GOOD + json.dumps({"text": "a", "ids": [[]] * 100_000})))


def test_bad_records_can_be_skipped_and_each_is_reported(write):
    path = write(LINES + '{"text": null}\n{"text": "cut\nwords\n' + GOOD + '{"text": "cut')
    places = []
    assert read(path, places.append) == [*TEXTS, "a"]
    assert places == [f"{path}, line {len(TEXTS) + n}" for n in (1, 2, 3, 5)]


@pytest.mark.parametrize("layout", ["array", "pretty array", "pretty objects"])
def test_skipping_a_title_keeps_the_records_after_it(layout, write):
    path, places = write(f"// exported today\n{LAID_OUT_AS[layout]}", "corpus.json"), []
    assert read(path, places.append) == TEXTS
    assert places == [f"{path}, line 1"]


@pytest.mark.parametrize("start", ["{\n", "{ \n", "[{"])
def test_broken_json_over_several_lines_is_not_skipped(start, write):
    with pytest.raises(InputError, match=r"line 1: .*not valid JSON"):
        read(write(f'{start}"text": oops,\n"quoted":\n{GOOD}}}'), lambda place: None)
