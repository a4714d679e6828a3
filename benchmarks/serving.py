"""`llm-quant quantize` against `llama-quantize`, both scored by llama.cpp: the table in docs/serving.md.

python benchmarks/serving.py --data FILE --held-out FILE --other FILE --out DIR [--model M] [--rows ...]

It needs llama.cpp's programs on PATH, and plain text. Each result is kept in DIR and made only once, so
several commands can share DIR. The table has every row that is there; `--rows` with no row only prints it.
"""

import argparse
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from llm_quant.experiments.markdown import print_table
from llm_quant.runs.folder import write_json

# Each of our rows, with its recipe and the type of theirs that it stands beside.
OURS = {"q4_0": ("q4_0", "Q4_0"), "iq4_nl": ("iq4_nl", "IQ4_NL"), "size": ("iq4_nl", "Q4_K_M")}
ROWS = [row for name, (_, kind) in OURS.items() for row in (kind, name)]
TEXTS = ("held_out", "other")
LLM_QUANT = (sys.executable, "-m", "llm_quant")

Result = dict[str, Any]


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.out = arguments, arguments.out
        self.original = self.out / "original.gguf"
        self._options = ("-c", arguments.context, "-b", arguments.context, "-t", arguments.threads)
        self.out.mkdir(parents=True, exist_ok=True)
        own = {key: str(value) for key, value in vars(arguments).items() if key not in ("rows", "out")}
        if (stored := self._once("settings", lambda: own)) != own:
            sys.exit(f"{self.out} was begun with other settings: {stored}. Choose another --out.")

    def stored(self, name: str) -> Result | None:
        file = self.out / f"{name}.json"
        return json.loads(file.read_bytes()) if file.exists() else None

    def measure(self, row: str) -> None:
        def score() -> Result:
            made = self._ours(row) if row in OURS else self._theirs(row)
            return {**made, **{text: self._divergence(row, self.out / made["file"], text) for text in TEXTS}}

        self._once(self.key(row), score)

    @staticmethod
    def key(row: str) -> str:
        return f"{'ours' if row in OURS else 'theirs'}-{row.lower()}"

    def _once(self, name: str, make: Callable[[], Result]) -> Result:
        with FileLock(self.out / f"{name}.lock"):
            if (result := self.stored(name)) is None:
                write_json(self.out / f"{name}.json", result := make())
            return result

    def _run(self, name: str, *words: object) -> Result:
        """Run a program, with its output in NAME.log, and return its minutes."""
        command, log = [str(word) for word in words], self.out / f"{name}.log"
        print(shlex.join(command), file=sys.stderr, flush=True)
        environment = {**os.environ, "OMP_NUM_THREADS": str(self.arguments.threads)}
        began = time.perf_counter()
        with log.open("w") as file:
            if subprocess.run(command, stdout=file, stderr=file, env=environment, check=False).returncode:
                sys.exit(f"{log.read_text(errors='replace')[-2000:]}\nIt failed. Its output is in {log}.")
        return {"minutes": (time.perf_counter() - began) / 60}

    def _export(self) -> None:
        command = (*LLM_QUANT, "export", self.arguments.model, self.original, "--format=gguf", "--dtype=fp32")
        self._once("original", lambda: self._run("original", *command))

    def _theirs(self, kind: str) -> Result:
        self._export()
        name, matrix = f"{self.key(kind)}-file", self.out / "imatrix.gguf"
        text = ("-f", self.arguments.data, "--chunks", self.arguments.imatrix_chunks, *self._options)
        collect = ("llama-imatrix", "-m", self.original, "-o", matrix, "--no-ppl", *text)
        collected = self._once("imatrix", lambda: self._run("imatrix", *collect))
        file = self.out / f"{self.key(kind)}.gguf"
        command = ("llama-quantize", "--imatrix", matrix, self.original, file, kind, self.arguments.threads)
        minutes = self._once(name, lambda: self._run(name, *command))["minutes"] + collected["minutes"]
        return {"file": file.name, "bytes": file.stat().st_size, "minutes": minutes}

    def _ours(self, row: str) -> Result:
        (recipe, kind), name, folder = OURS[row], f"{self.key(row)}-file", self.out / self.key(row)
        command = [*LLM_QUANT, "quantize", self.arguments.model, "--data", self.arguments.data]
        command += ["--quantization", recipe, "--out", folder, *shlex.split(self.arguments.quantize)]
        if row == "size":
            command += ["--size", self._theirs(kind)["bytes"]]

        def quantize() -> Result:
            is_resumed, timed = folder.exists(), self._run(name, *command)
            return {"minutes": None} if is_resumed else timed

        minutes, file = self._once(name, quantize)["minutes"], folder / "model.gguf"
        return {"file": str(file.relative_to(self.out)), "bytes": file.stat().st_size, "minutes": minutes}

    def _divergence(self, row: str, file: Path, text: str) -> Result:
        self._export()
        logits = ("--kl-divergence-base", self.out / f"{text}.logits", *self._options)
        scored = ("-f", getattr(self.arguments, text), "--chunks", self.arguments.chunks)
        self._once(text, lambda: self._run(text, "llama-perplexity", "-m", self.original, *scored, *logits))
        name = f"{self.key(row)}-{text}"
        log = self.out / f"{name}.log"
        for _ in range(3):  # on a busy core, it may exit before it has printed its last lines
            self._run(name, "llama-perplexity", "-m", file, "--kl-divergence", *logits)
            if found := re.search(r"Mean +KLD: +(\S+) ± +(\S+)\n", log.read_text("utf-8", "replace")):
                return {"kl": float(found[1]), "standard_error": float(found[2])}
        sys.exit(f"{log} gives no KL divergence. The text must fill two chunks, and 100 scored tokens.")


def table(benchmark: Benchmark) -> Iterator[list[str]]:
    for row in ROWS:
        if (result := benchmark.stored(benchmark.key(row))) is None:
            continue
        label, theirs = f"`llama-quantize` {row}", None
        if row in OURS:
            recipe, kind = OURS[row]
            label = f"`llm-quant quantize` {recipe}{f', at the size of {kind}' if row == 'size' else ''}"
            theirs = benchmark.stored(benchmark.key(kind))
        minutes = "resumed" if result["minutes"] is None else f"{result['minutes']:.1f}"
        cells = [label, f"{result['bytes'] / 1e6:.1f}", minutes]
        for text in TEXTS:
            cells.append("{kl:.4f} ± {standard_error:.4f}".format(**result[text]))
            cells.append(f"{result[text]['kl'] / (theirs[text]['kl'] or math.nan):.2f}" if theirs else "")
        yield cells


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--data", required=True, help="the text that both tools are given")
    add("--held-out", required=True, help="text of the same kind, which is not in --data")
    add("--other", required=True, help="text of another kind")
    add("--out", required=True, type=Path)
    add("--rows", nargs="*", choices=ROWS, default=ROWS, help="to measure; those in capitals are theirs")
    add("--context", type=int, default=512, help="tokens in a chunk, whose second half is scored")
    add("--chunks", type=int, default=8, help="of each text, to score")
    add("--imatrix-chunks", type=int, default=32)
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--quantize", default="", metavar="OPTIONS", help="for llm-quant, as in --quantize='--tokens 0'")
    arguments = parser.parse_args(argv)
    for program in ("llama-imatrix", "llama-quantize", "llama-perplexity"):
        if arguments.rows and not shutil.which(program):
            parser.error(f"{program} is not on PATH. docs/install.md says how to get llama.cpp.")
    benchmark = Benchmark(arguments)
    for row in arguments.rows:
        benchmark.measure(row)
    titles = ["file", "MB", "minutes", "KL, held out", "of theirs", "KL, other text", "of theirs"]
    print_table(titles, table(benchmark))


if __name__ == "__main__":
    main()
