import logging
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from llm_quant.data import progress
from llm_quant.notices import sent_to


def test_one_makes_an_entry_and_one_who_waits_shows_its_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "PROGRESS_SECONDS", 0.01)
    entry, is_making, was_relayed = tmp_path / "entry", Event(), Event()

    def make():
        assert not is_making.is_set()
        logging.getLogger(progress.__name__).info("half done")
        is_making.set()
        assert was_relayed.wait(30)
        entry.write_text("made")

    def show(line):
        if line == "Waiting for another process: half done":
            was_relayed.set()

    with sent_to(show), ThreadPoolExecutor(1) as pool:
        first = pool.submit(progress.make_once, entry, entry.read_text, make)
        assert is_making.wait(30)
        assert progress.make_once(entry, entry.read_text, make) == first.result() == "made"
    assert not list(tmp_path.glob("*.progress"))
