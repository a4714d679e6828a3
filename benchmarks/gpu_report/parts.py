"""What the report tests and times."""

import importlib
import importlib.util
import json
import math
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.gpu_report.jobs import ROOT, Job

PEER = "transformers"
# In the order of their start. Medium's peer compiles longest, so it goes ahead of ours.
RUNS = (
    *(("small", name) for name in ("bf16", "fp8", "int8", PEER)),
    *(("medium", name) for name in (PEER, "bf16", "fp8", "int8")),
)
# The most telling first, since time may run out.
TESTS = (
    "tests/precision/triton",
    "tests/precision/linear",
    "tests/precision/layers",
    "tests/training/test_gpu.py",
    "tests/run_setup/build/test_compile.py",
    "tests/precision/optim",
    "tests/precision/formats/test_stochastic.py",
    "tests/precision/formats/test_quantizer.py",
    "tests/models/gpt/test_model.py",
    "tests/colossal/test_plugin.py",
    "tests/colossal/self_check",
)
CORES = len(os.sched_getaffinity(0))
SLOTS = min(CORES, 4)
TIMED_SECONDS = 4
_GIB_FOR_A_WHOLE_BATCH = 70  # for as many runs as there are slots
_NOWHERE = "http://127.0.0.1:9"


def variables(scratch: Path) -> dict[str, str]:
    """The parts' environment: only the first GPU, no network, and a share of the cores for each compiler."""
    share = str(max(CORES // SLOTS, 1))
    return {
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
        "DATA": "",
        "HF_HUB_OFFLINE": "1",
        "LLM_QUANT_CACHE": str(scratch / "cache"),
        "OMP_NUM_THREADS": share,
        "TORCHINDUCTOR_COMPILE_THREADS": share,
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_BASE_URL": _NOWHERE,
        "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": _NOWHERE,
    }


def settings_of(size: str, gpu_gib: float | None) -> dict[str, Any]:
    """The shipped config's settings, on the built-in corpus. With no GPU, the model is tiny."""
    sys.modules["gpu_configs"] = package = ModuleType("gpu_configs")  # one config imports the other
    package.__path__ = [str(ROOT / "configs/gpu")]
    config = vars(importlib.import_module(f"gpu_configs.gpt2_{size}"))
    settings = {name: value for name, value in config.items() if not name.startswith("_")}
    del settings["VOCAB_SIZE"]  # already in the model
    settings.update(TOKENIZER="bytes", SPLIT="1,0", EVAL_STEPS=None, DIAGNOSTICS_STEPS=0)
    settings.update(WARMUP_RATIO=None, LR_DECAY="constant")  # as the peer, so that the losses fall alike
    if gpu_gib is None:
        tiny = dict(hidden_size=32, depth=1, num_heads=2, vocab_size=256, max_position_embeddings=16)
        settings.update(model=settings["model"] | tiny, SEQ_LENGTH=16, BATCH_SIZE=2)
        return settings | dict(COMPILE=False)
    halvings = max(math.ceil(math.log2(_GIB_FOR_A_WHOLE_BATCH / gpu_gib)), 0)
    return settings | dict(BATCH_SIZE=max(settings["BATCH_SIZE"] >> halvings, 1))


def run_jobs(gpu_gib: float | None, scratch: Path) -> dict[tuple[str, str], Job]:
    jobs = {}
    for size, name in RUNS if gpu_gib else RUNS[:4]:  # tiny models gain nothing from a second size
        settings = settings_of(size, gpu_gib)
        if name in ("int8", "fp8"):
            settings["quantization"] = dict(decoder=name)
        module = f"{__package__}.{'peer' if name == PEER else 'ours'}"
        arguments = ["-m", module, json.dumps(settings), str(TIMED_SECONDS if gpu_gib else 0)]
        jobs[size, name] = Job(f"{size}, {name}", arguments, variables(scratch), scratch)
    return jobs


def tests_job(has_gpu: bool, scratch: Path) -> Job:
    arguments = ["-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"]
    arguments += ["-p", f"{__package__}.outcomes", "-p", "no:cacheprovider", f"--basetemp={scratch}/tests"]
    if has_gpu:
        arguments += ["-m", "gpu"]
    else:
        arguments += ["-m", "not gpu and not slow and not full", "--rehearse"]
    if importlib.util.find_spec("xdist"):
        arguments += [f"-n={SLOTS if has_gpu else 1}", "--maxschedchunk=1"]
    paths = [path for path in TESTS if (ROOT / path).exists()]
    if not importlib.util.find_spec("triton"):  # a CPU's torch has none, and pytest would not even start
        paths = [path for path in paths if "triton" not in path]
    return Job("tests", [*arguments, *paths], variables(scratch), scratch)
