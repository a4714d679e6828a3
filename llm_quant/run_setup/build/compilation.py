"""What `COMPILE` does to a model, and whether it can here."""

import contextlib
import importlib
import io
import logging
from typing import Any

import torch

from llm_quant.errors import first_line
from llm_quant.models.head import Head
from llm_quant.models.protocol import Model
from llm_quant.run_setup.check.run import Setup

logger = logging.getLogger(__name__)


def will_compile(setup: Setup, device: torch.device) -> bool:
    """Return whether COMPILE is on and can be heeded. If it cannot, a notice says why."""
    if not setup.config.compiles_on(device.type):
        return False
    if reason := why_not_compiled(setup, device.type) or _trial_failure(device):
        logger.warning(f"COMPILE is not used: {reason}.")
    return not reason


def why_not_compiled(setup: Setup, device_type: str) -> str | None:
    if setup.config.deterministic and device_type == "cuda":
        return "on a GPU it picks its kernels by timing them, and DETERMINISTIC wins. Unset that for speed"
    return setup.spec.why_not_compiled(device_type)


def _trial_failure(device: torch.device) -> str | None:
    # On a CPU, importing it complains that CUDA is missing: in print under torch 2.5, and later in its log.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    with contextlib.redirect_stderr(io.StringIO()):
        importlib.import_module("torch.utils.cpp_extension")
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:
        reason = first_line(getattr(error, "inner_exception", error))
        return f"torch.compile does not work here ({reason}), so steps are slower"
    return None


def inductor_options(device: torch.device) -> dict[str, Any]:
    # PyTorch's own random numbers are the faster ones on a CPU, and drop what the plain path would.
    # A CPU's kernel is written for a number of threads, which only as an option is part of its cache key.
    return {"fallback_random": True, "cpp.threads": torch.get_num_threads()} if device.type == "cpu" else {}


def compile_blocks(model: Model, device: torch.device) -> None:
    """Compile the blocks, which share one graph, and the loss. Run them under `compiler_settings`."""
    options = inductor_options(device)
    for block in model.blocks:
        block.compile(dynamic=False, options=options)
    if isinstance(model.head, Head):
        model.head.compiled = True
