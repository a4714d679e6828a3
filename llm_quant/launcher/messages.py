"""Prints an error once, though every rank meets the same typo."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from datetime import timedelta

_WAIT = timedelta(seconds=20)


def say_once(text: str, say: Callable[[str], None]) -> None:
    """Say `text` unless torchrun's store shows that another rank has. With no store, each rank says it."""
    if os.getenv("TORCHELASTIC_USE_AGENT_STORE") != "True" or os.getenv("WORLD_SIZE", "1") == "1":
        return say(text)

    from torch.distributed import TCPStore

    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()
    key = f"llm-quant/said/{os.getenv('TORCHELASTIC_RESTART_COUNT')}/{digest}"
    try:
        store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_WAIT)
        if store.add(key, 1) > 1:
            return store.wait([f"{key}/done"])  # or this rank's exit would end the speaker first
    except (RuntimeError, KeyError, ValueError):
        return say(text)
    say(text)
    with contextlib.suppress(RuntimeError):
        store.set(f"{key}/done", "")
