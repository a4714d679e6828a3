"""How time and memory grow with the corpus: the figures in docs/data.md.

python benchmarks/scale.py [--only tokenize|search|start] [--megabytes 100 1000] [--tokens 1e7 1e10]

tokenize  `prepare` on JSON Lines made of the built-in corpus, beside the bare tokenizer on the same documents
search    the search for validation text in random ids, with the default split and the largest that validates
start     one step of the demo, one more after a resume, and the loader alone, on a sparse indexed corpus. Its
          zeros are not searched, so this is a start after the search has been cached

Each measurement is a process of its own.
"""

import argparse
import json
import multiprocessing
import os
import resource
import struct
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack, redirect_stdout
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tokenizers

from llm_quant.data import TrainLoader, load_tokenizer, open_corpus, prepare
from llm_quant.data.files.find import standard_library
from llm_quant.experiments.markdown import print_table

DOCUMENT_CHARS, DOCUMENT_TOKENS = 4000, 1000  # about those of web text
BARE_BATCH = 1000  # documents, as `datasets` hands them to a tokenizer
BATCHES = 20_000
TURN_SECONDS = 1.0


def alone(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Call the function in a new process. Return its result, and the peak resident set in MiB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *arguments).result()


def in_turns(*calls: tuple) -> list[tuple[Any, float, float]]:
    """Run each call as `alone` does, and also time it. They take turns, so a drift in load reaches all."""
    with ExitStack() as stack:
        running, seconds = {}, [0.0] * len(calls)
        for index, call in enumerate(calls):
            pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            process = psutil.Process(pool.submit(os.getpid).result())
            process.suspend()
            stack.callback(process.resume)
            running[pool.submit(_with_peak, *call)] = index, process
        while unfinished := [future for future in running if not future.done()]:
            for future in unfinished:
                index, process = running[future]
                began = time.perf_counter()
                process.resume()
                wait([future], TURN_SECONDS)
                process.suspend()
                seconds[index] += time.perf_counter() - began
        return [(*future.result(), seconds[index]) for future, (index, _) in running.items()]


def _with_peak(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    return function(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def documents() -> Iterator[str]:
    text = "".join(file.read_text("utf-8") for files in standard_library() for file in files)
    return cycle(text[start : start + DOCUMENT_CHARS] for start in range(0, len(text), DOCUMENT_CHARS))


def write_text(path: Path, megabytes: float) -> int:
    texts, count = documents(), 0
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            file.write(f"{json.dumps({'text': next(texts)})}\n".encode())
            count += 1
    return count


def run_prepare(path: Path) -> int:
    done = prepare(str(path), load_tokenizer(str(path.parent)), path.with_suffix(""))
    return done.tokens - done.documents


def run_bare(count: int, folder: Path) -> int:
    """Tokenize with the library's fastest call: nothing is read or written, and no id reaches Python."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts, tokens = islice(documents(), count), 0
    while batch := list(islice(texts, BARE_BATCH)):
        tokens += sum(map(len, tokenizer.encode_batch_fast(batch, add_special_tokens=False)))
    return tokens


def tokenize(folder: Path, arguments: argparse.Namespace) -> None:
    alone(save_tokenizer, arguments.tokenizer, folder)

    def row(megabytes: float) -> list[str]:
        path = folder / f"text-{megabytes:g}.jsonl"
        count = write_text(path, megabytes)
        calls = (run_prepare, path), (run_bare, count, folder)
        (tokens, peak, ours), (bare_tokens, _, bare) = in_turns(*calls)
        if tokens != bare_tokens:
            sys.exit(f"`prepare` gave {tokens:,} tokens, and the bare tokenizer {bare_tokens:,}.")
        return [
            f"{megabytes:,g} MB",
            f"{ours:.1f} s",
            f"{bare:.1f} s",
            f"{ours / bare:.2f}",
            f"{peak:.0f} MiB",
        ]

    print_table(
        ["text", "`prepare`", "bare tokenizer", "ratio", "peak memory"], map(row, arguments.megabytes)
    )


def save_tokenizer(name: str, folder: Path) -> None:
    load_tokenizer(name).save(folder)


def write_sparse(prefix: Path, tokens: int) -> None:
    """Write an indexed corpus whose ids are a sparse file of zeros. Its index has a real corpus's size."""
    count, chunk = tokens // DOCUMENT_TOKENS, 1 << 16
    with prefix.with_suffix(".bin").open("wb") as file:
        file.truncate(2 * count * DOCUMENT_TOKENS)
    with prefix.with_suffix(".idx").open("wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, count, count + 1))
        for start in range(0, count, chunk):
            np.full(min(chunk, count - start), DOCUMENT_TOKENS, "<i4").tofile(file)
        for stop, factor in ((count, 2 * DOCUMENT_TOKENS), (count + 1, 1)):
            for start in range(0, stop, chunk):
                (np.arange(start, min(start + chunk, stop), dtype="<i8") * factor).tofile(file)


def write_random(path: Path, tokens: int, tokenizer_name: str) -> None:
    """Write a token file of random documents, as nanoGPT's script would."""
    tokenizer, generator = load_tokenizer(tokenizer_name), np.random.default_rng(0)
    dtype = np.uint16 if tokenizer.vocab_size <= 2**16 else np.uint32
    with path.open("wb") as file:
        while file.tell() < tokens * dtype().itemsize:
            ids = generator.integers(tokenizer.vocab_size, size=(1000, DOCUMENT_TOKENS), dtype=dtype)
            ids[:, -1] = tokenizer.eos_id
            ids.tofile(file)


def time_open(path: Path, tokenizer_name: str, split: tuple | None) -> tuple[float, int]:
    """Return the seconds to open the corpus, and how many of its tokens validate."""
    tokenizer, start = load_tokenizer(tokenizer_name), time.perf_counter()
    corpus = open_corpus(str(path), tokenizer, split)
    return time.perf_counter() - start, corpus.validation_tokens


def search(folder: Path, arguments: argparse.Namespace) -> None:
    path, tokens = folder / "train.bin", int(arguments.searched_tokens)
    os.environ["LLM_QUANT_CACHE"] = str(folder / "cache")
    write_random(path, tokens, arguments.tokenizer)

    def row(split: tuple | None) -> list[str]:
        (first, validation), peak = alone(time_open, path, arguments.tokenizer, split)
        (again, _), _ = alone(time_open, path, arguments.tokenizer, split)
        of_search = [f"{first:.1f} s", f"{tokens / first / 1e6:.0f} million", f"{peak:.0f} MiB"]
        return [f"{tokens:,}", f"{validation:,}", *of_search, f"{again:.1f} s"]

    titles = ["tokens", "validation tokens", "first open", "tokens/s", "peak memory", "from the cache"]
    print_table(titles, map(row, [None, (4, 1, 0)]))


def time_train(prefix: Path, steps: int) -> float:
    from llm_quant.cli.main import main as llm_quant

    settings = (f"DATA={prefix}", "TOKENIZER=bytes", f"MAX_STEPS={steps}", "WARMUP_STEPS=0", "EVAL_BATCHES=1")
    settings += ("DATA_RULES=2",)
    start = time.perf_counter()
    with redirect_stdout(sys.stderr):
        if code := llm_quant(["train", f"--out={prefix}-run", *(f"--set={each}" for each in settings)]):
            raise RuntimeError(f"`train` exited with code {code}.")
    return time.perf_counter() - start


def time_loader(prefix: Path) -> tuple[float, float]:
    """Return the seconds to open the corpus and read a batch mid-epoch, and the MiB gained over many more."""
    import torch  # noqa: F401 (or the first batch would pay for the import)

    start = time.perf_counter()
    tokens = open_corpus(str(prefix), load_tokenizer("bytes"), rules=2).train
    shape = dict(seq_length=1024, batch_size=4, accumulation=1, rank=0, world_size=1)
    loader = TrainLoader(tokens, **shape, seed=0, vocab_size=256)
    loader.seek(loader.steps_per_epoch // 2)
    batches = (batch for epoch in cycle([loader]) for batch in epoch)
    next(batches)
    seconds, before = time.perf_counter() - start, psutil.Process().memory_info().rss
    for _ in islice(batches, BATCHES):
        pass
    return seconds, (psutil.Process().memory_info().rss - before) / 2**20


def start(folder: Path, arguments: argparse.Namespace) -> None:
    def row(tokens: int) -> list[str]:
        prefix = folder / f"sparse-{tokens}"
        write_sparse(prefix, tokens)
        (first, first_peak), (again, peak) = (alone(time_train, prefix, steps) for steps in (1, 2))
        (seek, growth), _ = alone(time_loader, prefix)
        of_train = [f"{first:.1f} s", f"{again:.1f} s", f"{max(first_peak, peak):.0f} MiB"]
        return [f"{tokens:,}", *of_train, f"{seek:.2f} s", f"{growth:.1f} MiB"]

    titles = ["tokens", "start", "resume", "peak memory", "open and seek", f"growth over {BATCHES:,} batches"]
    print_table(titles, (row(int(tokens)) for tokens in arguments.tokens))


def main() -> None:
    parts = {"tokenize": tokenize, "search": search, "start": start}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000], help="sizes of the text")
    parser.add_argument("--tokenizer", default="gpt2")
    parser.add_argument("--tokens", type=float, nargs="+", default=[1e7, 1e10], help="sizes of the corpora")
    parser.add_argument("--searched-tokens", type=float, default=1.2e9, help="size of the corpus to search")
    arguments = parser.parse_args()
    os.environ["WANDB_MODE"] = "disabled"
    with tempfile.TemporaryDirectory() as folder:
        for name in [arguments.only] if arguments.only else parts:
            parts[name](Path(folder), arguments)
            print(flush=True)


if __name__ == "__main__":
    main()
