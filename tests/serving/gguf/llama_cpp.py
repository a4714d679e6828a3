"""Run the real llama.cpp, and compare it with our own model."""

import contextlib
import http.client
import json
import math
import re
import socket
import subprocess
from typing import NamedTuple

import numpy as np
import torch

from llm_quant.inference.evaluate import evaluate
from llm_quant.inference.load import load_model
from tests.cluster import wait_until
from tests.processes import PATIENCE


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, timeout=PATIENCE)
    output = (done.stderr + done.stdout).decode(errors="replace")
    assert done.returncode == 0, output[-3000:]
    return output


def tokenize(path, text):
    (file := path.with_suffix(".txt")).write_bytes(text.encode())
    output = run("llama-tokenize", "-m", path, "-f", file, "--ids", "--no-escape", "--log-disable")
    return json.loads(output.splitlines()[-1])


class Gap(NamedTuple):
    loss: float  # ours
    difference: float  # of llama.cpp's loss from ours
    kl: float  # of its predictions from ours


@torch.no_grad()
def compare(source, path, text, window, chunks):
    """Score the second half of each chunk, as `llama-perplexity` does, with it and with `eval`'s code."""
    (file := path.with_suffix(".txt")).write_bytes(text.encode())
    sizes = ["-c", window, "-b", window, "--chunks", chunks, "-t", 1, "--no-warmup", "--no-escape"]
    saved = path.with_suffix(".logits")
    command = ["llama-perplexity", "-m", path, "-f", file, *sizes, "--save-all-logits", saved]
    # Now and then it exits before its logger has printed the last lines.
    attempts = (re.search(r"Final estimate: PPL = (\S+) ", run(*command)) for _ in range(10))
    their_loss = math.log(float(next(filter(None, attempts))[1]))

    tokenizer, model, half = source.tokenizer(), load_model(source), window // 2
    ids = np.array([*tokenizer.start_ids, *tokenizer.encode(text)][: window * chunks])
    # After 20 bytes come the ids, and a row for each prediction: two floats that scale its 16-bit numbers.
    assert np.fromfile(saved, np.int32, len(ids), offset=20).tolist() == ids.tolist()
    rows = np.fromfile(saved, np.uint16, offset=20 + 4 * len(ids)).reshape(chunks, half - 1, -1)
    loss = kl = 0.0
    for chunk, numbers in zip(ids.reshape(chunks, window), rows, strict=True):
        chunk[: len(tokenizer.start_ids)] = tokenizer.start_ids
        starts = range(1, 2, half - 1)  # of one window, whose first half an earlier one has scored
        loss += evaluate(model, np.append(0, chunk), starts, window, lambda _: None).loss / chunks
        ours = model(torch.from_numpy(chunk)[None])[0, half:-1].log_softmax(-1)
        scale, least = np.hsplit(numbers[:, :4].copy().view(np.float32), 2)
        theirs = torch.from_numpy(numbers[:, 4 : 4 + ours.shape[1]] * scale + least).log_softmax(-1)
        kl += (ours.exp() * (ours - theirs)).sum(-1).mean().item() / chunks
    return Gap(loss, their_loss - loss, kl)


@contextlib.contextmanager
def server(path, window):
    """Serve a file on loopback, and yield a function that posts JSON to it."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def ask(route, **body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as link:
            link.request("POST" if body else "GET", route, json.dumps(body) if body else None)
            return json.load(link.getresponse())

    def is_ready():
        assert job.poll() is None, log.read_text(errors="replace")[-3000:]
        with contextlib.suppress(ConnectionError):
            return ask("/health").get("status") == "ok"

    options = ["--host", "127.0.0.1", "--port", port, "-c", window, "-np", 1, "-t", 1, "--offline"]
    with (log := path.with_suffix(".log")).open("w") as file:
        job = subprocess.Popen(["llama-server", "-m", path, *map(str, options)], stdout=file, stderr=file)
    try:
        wait_until(is_ready)
        yield ask
    finally:
        job.kill()
        job.wait()
