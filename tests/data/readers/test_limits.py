"""The limits at their real sizes. Each file unpacks to far more than the process may hold."""

import gzip

import pytest

from llm_quant.data.readers.documents import MAX_RECORD_CHARS
from tests.memory_cap import run_capped

pytestmark = pytest.mark.slow
MIB = 2**20


def repeated(start, filler, mebibytes, end=""):
    first, block, last = (gzip.compress(x.encode()) for x in (start, filler * (MIB // len(filler)), end))
    return first + block * mebibytes + last


def prepare(path, tokenizer="bytes"):
    return run_capped("llm_quant.data", 640, "prepare", path, f"--tokenizer={tokenizer}", f"--out={path}-ids")


@pytest.mark.parametrize(
    ("start", "filler", "message"),
    [
        ('{"text": "', "a b ", "line 2: the record is longer than 64,000,000 characters"),
        ('{"text": "a", "ids": [', "[],", "line 2: the record holds over 2,000,000 values"),
        ('{"text": ', "[", "line 2: the record is nested too deeply"),
        ('{"text": ', '{"a":', "line 2: the record is nested too deeply"),
    ],
)
def test_a_record_of_four_gigabytes_is_refused_in_little_memory(start, filler, message, write):
    result = prepare(write(repeated('{"text": "fine"}\n' + start, filler, 4096)))
    assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr


def test_a_word_of_four_gigabytes_is_refused_in_little_memory(bpe, write):
    result = prepare(write(repeated("", "acgt", 4096)), bpe.name)
    assert result.returncode == 2 and "2,000,000 characters with no break" in result.stderr


def test_a_record_just_inside_the_limits_is_read_in_the_same_memory(write):
    mebibytes = MAX_RECORD_CHARS // MIB
    result = prepare(write(repeated(f'{{"meta": {"[" * 500}{"]" * 500}, "text": "', "a b ", mebibytes, '"}')))
    assert result.returncode == 0 and f"1 document into {mebibytes * MIB + 1:,} tokens" in result.stderr
