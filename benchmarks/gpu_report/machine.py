"""The part that describes the machine. It names no host, user or variable."""

import contextlib
import os
import platform
import subprocess
from importlib import metadata

import psutil

from llm_quant import __version__
from llm_quant.errors import first_line
from llm_quant.launcher.findings import tell

_PACKAGES = ("torch", "triton", "transformers", "colossalai", "bitsandbytes", "wandb", "protobuf", "pytest")


def version(name: str) -> str | None:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return None


def ask(*command: str) -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.strip()
    return None


def main() -> None:
    versions = {"llm-quant": __version__, "python": platform.python_version()}
    about = {
        "commit": ask("git", "rev-parse", "--short", "HEAD"),
        "host": f"{len(os.sched_getaffinity(0))} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB",
        "nvidia-smi": ask("nvidia-smi", "--query-gpu=driver_version,power.limit,memory.used", "--format=csv"),
    }
    tell({"versions": versions | {name: version(name) for name in _PACKAGES}, "about": about})
    import torch

    try:
        (torch.ones(1, device="cuda") + 1).item()  # a torch that is too old for a GPU still sees it
    except (AssertionError, RuntimeError) as error:
        tell({"gpu": None, "why_not": first_line(error)})
    else:
        memory = torch.cuda.get_device_properties(0).total_memory
        tell({"gpu": torch.cuda.get_device_name(0), "gpu_gib": memory / 2**30, "cuda": torch.version.cuda})


if __name__ == "__main__":
    main()
