"""The device and the share of the cores that a rank takes."""

import os
from typing import Any

import psutil
import torch

from llm_quant.errors import InputError, first_line


def choose_device(local_rank: int = 0) -> torch.device:
    """This rank's GPU, made the current one. The CPU only where the machine shows no GPU."""
    count = torch.cuda.device_count()  # NVML's, which also counts GPUs that CUDA cannot open
    if not count:
        return torch.device("cpu")
    if count == 1:
        local_rank = 0  # a scheduler may show each task only its own GPU
    if not 0 <= local_rank < count:
        raise InputError(
            f"Local rank {local_rank} has no GPU: this node shows {count}. Start one rank per GPU."
        )
    device = torch.device("cuda", local_rank)
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).item()  # a build has kernels for some generations of GPU only
    except RuntimeError as error:
        remedy = "See with nvidia-smi whether another program holds it."
        if "no kernel image" in str(error) or "driver" in str(error).lower():
            remedy = "Install a build that fits this GPU and its driver, as docs/install.md shows."
        raise InputError(
            f"PyTorch {torch.__version__} cannot use GPU {local_rank}: {first_line(error)}. "
            f'{remedy} To run on the CPU, set CUDA_VISIBLE_DEVICES="".'
        ) from None
    return device


def claim_gpu(store: Any, rank: int, device: torch.device) -> None:
    """Refuse a GPU that another rank has. NCCL would too, but with a traceback that names neither."""
    key = f"gpu/{torch.cuda.get_device_properties(device).uuid}"
    if (owner := int(store.compare_set(key, "", str(rank)))) != rank:
        raise InputError(f"Ranks {owner} and {rank} have the same GPU. Start one rank per GPU.")


def thread_count(cores: list[int], ranks_sharing: int) -> int:
    chosen = os.environ.get("OMP_NUM_THREADS")
    if chosen == "1" and "TORCHELASTIC_RUN_ID" in os.environ:
        # torchrun sets it to 1 for its workers, unless the user had set it for torchrun.
        chosen = psutil.Process(os.getppid()).environ().get("OMP_NUM_THREADS")
    if chosen and chosen.isdecimal():
        return max(1, int(chosen))
    per_core = (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or psutil.cpu_count() or 1)
    return max(1, len(cores) // max(per_core, 1) // ranks_sharing)
