import bz2
import gzip
import io
import json
import logging
import lzma
import re
import tracemalloc

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console
from rich.logging import RichHandler
from tqdm import tqdm

from logging_hooks import strict_json
from logging_hooks.jsonl import format_row
from logging_hooks.parsing import messages as log_messages
from logging_hooks.parsing import records as log_records
from logging_hooks.parsing.logs import parse_log, read_log
from logging_hooks.parsing.messages import LONGEST, split_messages
from tests.logging_hooks.parsing.log_samples import (
    MEGATRON,
    MIB,
    NOTHING,
    RECORDS,
    VALIDATIONS,
    colossalai_bar,
    megatron,
    nanogpt,
    torchtitan,
)

seeded = settings(derandomize=True, database=None, deadline=None)
LINES = [line for line, _ in RECORDS + VALIDATIONS] + NOTHING
LOG = "\n".join(LINES) + "\n"
EXPECTED = [values for _, values in RECORDS]
PREFIXES = [
    "",
    " 12: ",
    "[rank3]:",
    "[default0]:",
    "node-7: ",
    "2025-01-02 03:04:05 ",
    "INFO ",
    "[1,0]<stdout>:",
]


def parse(log, **options):
    return strict_json(list(parse_log(log, **options)))


def read(data):
    return strict_json(list(read_log(io.BytesIO(data))))


@pytest.mark.parametrize(("line", "values"), RECORDS, ids=range(len(RECORDS)))
def test_a_line_gives_its_values_behind_any_prefix_and_in_colour(line, values):
    coloured = re.sub(r"\d+(\.\d+)?", "\x1b[1;36m\\g<0>\x1b[0m", line)
    pasted = (coloured.replace("\x1b", shown) for shown in ("", "\ufffd", "\u241b", "^[", "#033"))
    for text in (*(prefix + line for prefix in PREFIXES), coloured, *pasted):
        assert parse(text) == [values], text


@pytest.mark.parametrize(("line", "step"), VALIDATIONS, ids=range(len(VALIDATIONS)))
def test_a_validation_is_given_only_when_asked_for_and_under_its_own_name(line, step):
    assert parse(line) == []
    assert parse(line, validation=True) == [{**step, "val_loss": 5.25}]


def test_nanogpt_has_both_losses_on_one_line():
    line = "step 500: train loss 1.7500, val loss 1.9375"
    assert parse(line) == [dict(step=500, loss=1.75)]
    assert parse(line, validation=True)[1:] == [dict(val_loss=1.9375)]


def test_settings_and_other_talk_give_nothing():
    assert [line for line in NOTHING if parse(line, validation=True)] == []


def test_lines_leave_each_other_alone():
    assert parse(LOG) == parse(LINES) == parse(io.StringIO(LOG)) == parse(LOG.encode()) == EXPECTED
    assert parse(LINES[::-1]) == EXPECTED[::-1]


def test_records_that_two_writers_put_on_one_line_stay_apart():
    assert parse(megatron(30, 6.5) + megatron(31, 6.25)) == [MEGATRON, {**MEGATRON, "step": 31, "loss": 6.25}]
    glued = colossalai_bar(1, 4.5) + "INFO: [Epoch 3 / Test]: Loss = 9 | Peak memory = 1 GB"
    assert parse(glued) == parse(colossalai_bar(1, 4.5))
    assert parse("{'eval_loss': 9.0, 'epoch': 1}{'loss': 2.0, 'epoch': 1}") == [dict(loss=2)]


@pytest.mark.parametrize("show_path", [False, True])
@pytest.mark.parametrize("prefix", ["", "3: ", "[rank0]:"])
def test_what_rich_wraps_is_read_at_any_width(show_path, prefix):
    messages = {
        "[Epoch 1 / Train]: Loss = 4.5 | LR = 2.5e-05 | Throughput = 31.5": dict(
            loss=4.5, lr=2.5e-5, samples_per_sec=31.5
        ),
        "[Epoch 1 / Test]: Accuracy = 0.25 | Loss = 7.5 | Throughput = 99.5": None,
        "[2/9] Loss:3.250, Step time: 0.750s, TFLOPS: 12.500, FWD time: 0.250s, OPTIM time: 0.125s": dict(
            step=2, loss=3.25, step_time_s=0.75, tflops=12.5
        ),
        "[Epoch 1 / Train]: GPU: allocated 5.0 MB, max allocated 6.5 MB, cached: 8.0 MB": dict(
            peak_memory_bytes=6.5 * MIB
        ),
    }
    for width in range(70, 130, 7):
        console = Console(file=io.StringIO(), width=width, force_terminal=width % 2 == 0)
        handler = RichHandler(console=console, show_path=show_path, markup=True)
        for message in messages:
            text = f"colossalai - colossalai - INFO: {message}"
            handler.emit(logging.LogRecord("colossalai", logging.INFO, "/hooks.py", 97, text, (), None))
        log = [prefix + line for line in console.file.getvalue().splitlines()]
        assert parse(log) == list(filter(None, messages.values())), "\n".join(log)


@pytest.mark.parametrize("field", ["params norm", "consumed tokens"])
def test_a_megatron_row_is_read_whichever_space_it_was_wrapped_at(field):
    line, values = next(each for each in RECORDS if field in each[0])
    for space in re.finditer(" ", line[line.index("|") :]):
        at = line.index("|") + space.start()
        assert parse(f"{line[:at]}\n{line[at + 1 :]}") == [values]


def test_a_real_progress_bar_gives_each_step_once():
    file, losses = io.StringIO(), [9.5, float("nan"), 7.25]
    for loss in (bar := tqdm(losses, desc="[Epoch 0 / Train]", file=file, mininterval=0, ncols=200)):
        bar.set_postfix(loss=loss, lr=1e-5, throughput="16 sample_per_sec")
    assert parse(file.getvalue()) == [
        dict(loss=loss, lr=1e-5, samples_per_sec=16) for loss in (9.5, "nan", 7.25)
    ]


def test_a_message_on_a_bars_line_does_not_make_its_redraw_a_step():
    bar, message = colossalai_bar(1, 4.5), "INFO: Rank 1: peak memory usage = 2 MB."
    (step,), peak = parse(bar), dict(peak_memory_bytes=2 * MIB)
    assert parse([bar + message, bar]) == [step | peak]
    assert parse([bar, bar + message, bar]) == [step, peak]


def test_a_whole_line_is_given_before_the_next_is_asked_for():
    def live(line):
        yield line
        raise AssertionError("it waited")

    for line in (megatron(1, 2), torchtitan(1, 2), nanogpt(1, 2), colossalai_bar(1, 2), "{'loss': 2.0}"):
        assert next(parse_log(live(line)))["loss"] == 2


@settings(seeded, max_examples=40)
@given(st.integers(0, 10**8), st.floats(0, 1e30), st.floats(0.1, 1e7), st.integers(0, 10**10))
def test_any_figures_come_back_as_printed(step, loss, ms, tps):
    ours, theirs = parse([megatron(step, loss, ms), torchtitan(step, loss, tps)])
    assert (ours["step"], ours["loss"]) == (step, float(f"{loss:.6E}"))
    assert ours["step_time_s"] == pytest.approx(round(ms, 1) / 1000, rel=1e-12)
    assert (theirs["step"], theirs["loss"], theirs["tokens_per_sec"]) == (step, float(f"{loss:.4f}"), tps)


FORMS = {
    "CRLF": LOG.replace("\n", "\r\n").encode(),
    "pasted from a web page": LOG.replace(" ", "\N{NO-BREAK SPACE}").encode(),
    "no last newline": LOG.rstrip().encode(),
    "invalid bytes": LOG.encode().replace(b"\n", b"\n\xff\xc3(\x00\n"),
    "zeros first": bytes(4096) + LOG.encode(),
    **{name: LOG.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")},
    "utf-16-be": f"\ufeff{LOG}".encode("utf-16-be"),
    "cp1252": LOG.encode("cp1252", errors="replace") + b"\xe9",
    **{module.__name__: module.compress(LOG.encode()) for module in (gzip, bz2, lzma, zstandard)},
    "pzstd": b"\x50\x2a\x4d\x18\x04\0\0\0size" + zstandard.compress(LOG.encode()),
    "gzip of UTF-16": gzip.compress(LOG.encode("utf-16")),
    "zstd frames": b"".join(zstandard.compress(f"{line}\n".encode()) for line in LINES),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_in_any_form(form):
    assert read(FORMS[form]) == EXPECTED


@pytest.mark.parametrize("form", ["gzip", "bz2", "lzma", "zstandard"])
def test_an_archive_that_was_cut_off_is_an_error(form):
    with pytest.raises(OSError, match="cut off"):
        read(FORMS[form][:-20])


def test_a_gzip_that_was_cut_off_first_gives_its_records():
    records = read_log(io.BytesIO(gzip.compress(f"{nanogpt(1, 2)}\n{nanogpt(2, 2)}\n".encode())[:-8]))
    assert [next(records)["step"], next(records)["step"]] == [1, 2]
    with pytest.raises(OSError, match="cut off"):
        next(records)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_an_encoding_without_its_mark_is_not_guessed(encoding):
    with pytest.raises(OSError, match="without a byte-order mark"):
        read(LOG.encode(encoding))


def test_zstd_with_a_long_window():
    packer = zstandard.ZstdCompressor(compression_params=zstandard.ZstdCompressionParameters(window_log=28))
    stream = packer.compressobj()
    assert read(stream.compress(LOG.encode()) + stream.flush()) == EXPECTED


@pytest.mark.parametrize("data", [b"", zstandard.compress(b"")], ids=["plain", "zstd"])
def test_the_callers_stream_stays_open(data):
    stream = io.BytesIO(data)
    assert list(read_log(stream)) == []
    assert not stream.closed


WORDS = sorted({word for line in LINES for word in re.findall(r"[A-Za-z_]+|\W", line)})
ODD = [
    "9" * 50,
    "1e999",
    "1e-999",
    "-",
    "nan",
    "inf",
    "٣",
    "ı",
    "\r",
    "\n",
    "\x1b[",
    "\0",
    "\ud800",
    " " * 30,
]


@st.composite
def damaged_lines(draw):
    parts = re.split(r"([\d.]+|\W)", draw(st.sampled_from(LINES)))
    for _ in range(draw(st.integers(0, 6))):
        parts[draw(st.integers(0, len(parts) - 1))] = draw(
            st.sampled_from(ODD) | st.sampled_from(WORDS) | st.text()
        )
    return "".join(parts)


@pytest.mark.slow
@settings(seeded, max_examples=400)
@given(st.lists(damaged_lines(), max_size=4).map("".join), st.binary())
def test_it_never_raises_and_gives_only_numbers(text, noise):
    for record in (*parse_log(text, validation=True), *read_log(io.BytesIO(b"    " + noise))):
        assert record.keys() - {"step"}
        assert {type(value) for value in record.values()} <= {int, float}
        assert json.loads(format_row(record)).keys() == record.keys()


@pytest.mark.parametrize("odd", ODD[:8])
def test_no_number_in_any_place_makes_it_raise(odd):
    for line, values in RECORDS:
        for number in re.finditer(r"\d[\d.]*", line):
            records = parse(line[: number.start()] + odd + line[number.end() :])
            assert all(
                record.keys() <= {*values, "lr", "loss", "mfu", "samples_per_sec"} for record in records
            )


@settings(seeded, max_examples=20)
@given(st.integers(1, 500))
def test_the_size_of_the_pieces_makes_no_difference(size):
    text = "\x1b[31m" + "\x1b[0m\r\n".join(LINES[::5])
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    assert list(split_messages(pieces)) == list(split_messages([text]))


def test_no_pattern_repeats_without_a_bound():
    """So a match that is tried at one place costs a fixed amount, however long the line is."""
    modules = (log_messages, log_records)
    patterns = [each for module in modules for each in vars(module).values() if isinstance(each, re.Pattern)]
    assert log_records.START in patterns and log_records.LABEL in patterns
    for pattern in patterns:
        bare = re.sub(r"\[(?:\\.|[^\]])*\]", "x", re.sub(r"\\.", "x", pattern.pattern))
        assert not re.search(r"[*+]|,\}", bare)


class Metered:
    """Counts the characters that a pattern is given."""

    def __init__(self, pattern, sizes):
        self.pattern, self.sizes = pattern, sizes

    def __getattr__(self, method):
        def call(*arguments):
            if method != "match":  # that is tried at one place only
                self.sizes.append(len(arguments[-1]))
            return getattr(self.pattern, method)(*arguments)

        return call


def assert_linear(piece, size):
    text, sizes = piece * (size // len(piece)) + "; " + nanogpt(7, 2.5), []
    with pytest.MonkeyPatch.context() as patch:
        for module in (log_messages, log_records):
            for name, value in list(vars(module).items()):
                if isinstance(value, re.Pattern):
                    patch.setattr(module, name, Metered(value, sizes))
        assert parse(text)[-1]["step"] == 7
    assert sum(sizes) < 10 * len(text)
    assert max(sizes) < 4 * LONGEST


@pytest.mark.slow
@settings(seeded, max_examples=30)
@given(damaged_lines().filter(bool))
def test_work_is_linear_in_the_input(piece):
    assert_linear(piece, 6 * LONGEST)


@pytest.mark.slow
@pytest.mark.parametrize("piece", ["1", " ", "loss=", "\x1b[", "a,\n" + " " * 29])
def test_work_is_linear_on_ten_megabytes(piece):
    assert_linear(piece, 10**7 if "\n" not in piece else 10**6)


@pytest.mark.parametrize(
    "line", [megatron(30, 6.5), "{'loss': 2.5, 'epoch': 1.0}", " 12.5 sample_per_sec, 3 Tflops;"]
)
def test_no_record_of_a_long_line_is_lost_or_cut(line):
    count = 5 * LONGEST // len(line)
    assert parse(line * count) == parse(line) * count


@pytest.mark.slow
@pytest.mark.parametrize("end", ["\n", "\r", ""])
def test_memory_does_not_grow_with_the_log(end):
    def peak(blocks):
        stream = io.BytesIO(f"{'x' * 4000} {nanogpt(1, 2)} {end}".encode() * blocks)
        tracemalloc.start()
        try:
            assert sum(1 for _ in read_log(stream)) == blocks
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(250) < 1.5 * peak(50)
