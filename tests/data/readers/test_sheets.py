import csv
import gzip
import io
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_quant.data import check_files, prepare, read_tokens
from llm_quant.data.readers.documents import read_documents
from llm_quant.errors import InputError
from tests.data.conftest import read

TEXTS = ["Rain, then sun; wind.", '"Well," she said.\nAnd left.', " naïve\t漢字"]
ALL = (1, 0, 0)


def sheet(texts=TEXTS, header=("id", "text"), **dialect):
    out = io.StringIO()
    rows = [[str(at) if name == "id" else text for name in header] for at, text in enumerate(texts)]
    csv.writer(out, **dialect).writerows([header, *rows])
    return out.getvalue()


def texts_of(path, *options):
    return ["".join(document) for document in read_documents(Path(path), *options)]


SAVED = {
    "a.csv": sheet(),
    "semicolons.CSV": "\ufeff" + sheet(delimiter=";"),
    "sep.csv": "sep=;\r\n" + sheet(delimiter=";"),
    "title.csv": "Our stories,\r\n,\r\n" + sheet() + ",\r\n\r\n",
    "notes.csv": "Saved on May 3, 2024\n" + sheet(header=("id", "text", "id")),
    "quoted.csv": sheet(header=(" Text ", "id"), quoting=csv.QUOTE_ALL),
    "mac.csv": sheet().replace("\r\n", "\r"),
    "alone.csv": sheet(header=("text",), delimiter=";"),
    "appended.csv": sheet(TEXTS[:1]) + "\ufeff" + sheet(TEXTS[1:]),
    "wider.csv": sheet().replace("\r\n", ",,\r\n"),
    "a.tsv": sheet(delimiter="\t"),
    "unicode.txt": sheet(delimiter="\t").encode("utf-16"),
    "a.csv.gz": gzip.compress(sheet().encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_row_of_the_text_column_is_a_document(name, write):
    assert read(write(SAVED[name], name), ALL)[0] == TEXTS


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.text('a,;"\t\n é', min_size=1), max_size=4), st.sampled_from(",;\t|"))
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, texts, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(sheet(texts, delimiter=delimiter).encode())
    assert texts_of(path) == texts


def test_a_tsv_without_quoting_keeps_its_quotes(write):
    texts = ['"Well," she said.', '"Never closed', '"Whole"']
    assert texts_of(write("text\tid\n" + "".join(f"{text}\t1\n" for text in texts), "a.tsv")) == texts


@pytest.mark.parametrize("row", ["{at}\t{text}", "{text}\t{at}", "{at}\t{text}\t{at}"])
def test_quotes_in_different_rows_of_a_tsv_do_not_join_them(row, write):
    texts = ['"Hello there', "second row", 'he is 6 ft 2"', "last"]
    lines = [row.format(at=at, text=text) for at, text in [("id", "text"), *enumerate(texts)]]
    assert texts_of(write("\n".join(lines), "a.tsv")) == texts


@pytest.mark.parametrize("texts", [["if a:\n\tb", "two\nlines"], ['say("a")\n\tb']])
def test_a_quoted_tsv_keeps_lines_that_look_like_rows(texts, write):
    assert texts_of(write(sheet(texts, delimiter="\t"), "a.tsv")) == texts


@pytest.mark.parametrize(
    "content",
    [
        "id,type,content\n1,text,Rain\n2,image,Sun\n",
        "Our posts\n\n,type,content,\n0,image,Sun,\n1,text,,\n",
        "type;content\r\r\ntext;Rain\r\r\n",
        "id;content\n1;sound, text, and image\n",
        'id,content,label\n1,"A title\ntext\nmore",2\n',
        "1,text,Rain\n2,image,Sun\n3,text,Wind\n4,text,Snow\n",
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(content, write):
    with pytest.raises(InputError, match='no column named "text"'):
        read(write(content, "a.csv"))


def test_prose_that_mentions_the_column_is_prose(write):
    assert texts_of(write("text, id\nand more", "a.txt")) == ["text, id\nand more"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('id,text\n1,"a\nb"\n2,c,d\n', "line 4: the row has 3 cells, and the header 2"),
        ('id,text\n1,a\n2,"cut', "line 3: the row is cut off"),
        ('id\ttext\n1\t"cut\nhere', "line 3: the row has 1 of the 2 cells"),
        ("text,text\na,b\n", "line 1: several columns"),
        ("id,body\n1,a\n", "no column named \"text\". It starts with 'id,body'.*--text-field"),
        (b"PK\x03\x04" + bytes(26) + b"[Content_Types].xml", "Save it as CSV"),
    ],
)
def test_a_bad_sheet_is_named_with_its_line(content, message, write, as_bytes):
    for reader in (read_tokens, check_files):
        with pytest.raises(InputError, match=rf"a\.csv.*{message}"):
            reader(write(content, "a.csv"), as_bytes)


def test_prepare_takes_another_column_and_skips_bad_rows(write, as_bytes, tmp_path):
    data = write("id,body\n1,a\n2,b,c\n3,d\n", "a.csv")
    prepare(data, as_bytes, tmp_path / "out", text_field="body", skip_bad_records=True)
    assert read(tmp_path / "out", ALL)[0] == ["a", "d"]
    with pytest.raises(InputError, match="is plain text, and has no fields"):
        prepare(write("id,body\n", "a.txt"), as_bytes, tmp_path / "other", text_field="body")


def test_among_other_files_a_sheet_without_text_is_read_whole(write, tmp_path):
    write("x,y\n1,2", "data/a.csv"), write("prose", "data/b.txt")
    train, _, notices = read(tmp_path / "data", ALL)
    assert train == ["x,y\n1,2", "prose"] and "is read as one document" in notices


def test_the_cache_tells_a_sheet_from_a_text_of_the_same_bytes(write):
    assert read(write("id,text\n1,a", "a.txt"), ALL)[0] == ["id,text\n1,a"]
    assert read(write("id,text\n1,a", "a.csv"), ALL)[0] == ["a"]


@pytest.mark.parametrize("name", ["crawl.warc.gz", "crawl.warc.wet.gz", "00001"])
def test_a_crawl_archive_is_refused(name, write):
    record = b"WARC/1.0\r\nWARC-Type: response\r\nContent-Length: 4\r\n\r\nRain\r\n\r\n"
    with pytest.raises(InputError, match="is a WARC crawl archive"):
        read(write(gzip.compress(record), name))
