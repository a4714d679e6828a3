"""Where tokenized corpora are kept, so that each is made once however many ranks and jobs ask for it."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from llm_quant.data.kinds import has_sheet_name, is_code
from llm_quant.data.progress import make_once
from llm_quant.data.readers.text import read_text
from llm_quant.data.tokens.indexed import Stored, open_indexed, pair
from llm_quant.data.tokens.tokenizer import Tokenizer
from llm_quant.errors import reading, writing

FORMAT_VERSION = 1  # of a cache entry. A change to the tokens themselves needs new DATA_RULES
REMEMBER_ABOVE_BYTES = 1 << 26


def cache_folder() -> Path:
    if folder := os.environ.get("LLM_QUANT_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "llm-quant"


def cache_entry(key: str, suffix: str = "") -> Path:
    return cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}{suffix}"


def cached(
    files: list[Path], tokenizer: Tokenizer, write: Callable[[Path], object], rules: int, chats: str = ""
) -> Stored:
    """Return the tokens of `files` from the cache. A missing or damaged entry is made by `write(prefix)`.

    For conversations, `chats` identifies the template.
    """
    key = f"{FORMAT_VERSION} {tokenizer.fingerprint} {_digest(files, _stored_bytes(files))}"
    if rules >= 3:  # these rules add a BOS, and a file's name affects how they read it
        key += f" {rules} {tokenizer.start_ids} {[(has_sheet_name(file), is_code(file)) for file in files]}"
    prefix = cache_entry(key + chats)

    def make() -> None:
        try:
            write(prefix)
        except FileExistsError:  # only now is it sure that these are damaged, and not another node's
            for damaged in reversed(pair(prefix)):
                damaged.unlink(missing_ok=True)
            write(prefix)

    with writing(f"The token cache {prefix.parent}", "Set LLM_QUANT_CACHE to a writable folder with room."):
        return make_once(prefix, lambda: open_indexed(prefix, tokenizer), make)


def text_digest(file: Path) -> str:
    """Hash a file's text, so that two copies match however each is compressed."""
    return _digest([file], map(str.encode, read_text(file)), ".text")


def _digest(files: list[Path], content: Iterator[bytes], kind: str = "") -> str:
    """Hash `content`. A large corpus's hash is cached until a file is touched, to spare a restart."""
    digest = hashlib.sha256()
    with reading():
        stats = [file.stat() for file in files]
        state = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
        note = cache_entry(repr(([file.resolve() for file in files], state)), f"{kind}.sha256")
        with suppress(OSError):
            if len(remembered := note.read_text(errors="replace")) == 64:  # else it is being written just now
                return remembered
        for block in content:
            digest.update(block)
    if sum(stat.st_size for stat in stats) > REMEMBER_ABOVE_BYTES:
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest.hexdigest())
    return digest.hexdigest()


def _stored_bytes(files: list[Path]) -> Iterator[bytes]:
    for path in files:
        yield f"{path.stat().st_size}:".encode()  # where one file ends and the next starts matters
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                yield block
