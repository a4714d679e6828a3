"""The machine's matmul peak, sampled all through a benchmark, and a contender's share of it."""

import statistics
import time

import torch
from workload import SEQ_LENGTH, VOCAB_SIZE

from llm_quant.models import GPTSpec
from llm_quant.precision.formats.dtypes import DTYPES, is_native
from llm_quant.run_setup.cpu_peak import measure_peak_tflops

_SPEC = GPTSpec(vocab_size=VOCAB_SIZE, max_position_embeddings=SEQ_LENGTH)
_FLOPS = _SPEC.flops_per_token(SEQ_LENGTH)
_DECODER_FLOPS = 6 * _SPEC.depth * _SPEC.hidden_size * (4 * _SPEC.hidden_size + 2 * _SPEC.mlp_size)
_HEAD_FLOPS = 6 * _SPEC.hidden_size * VOCAB_SIZE


class MatmulPeak:
    def __init__(self) -> None:
        self._tflops: dict[str, list[float]] = {}

    def sample(self) -> None:
        for precision in ("fp32", "bf16", "int8"):
            if torch.cuda.is_available():
                rate = _gpu_tflops(precision)
            else:
                rate = measure_peak_tflops(precision, torch.get_num_threads(), seconds=0.05)
            if rate is not None:
                self._tflops.setdefault(precision, []).append(rate)

    def share(self, name: str, tokens_per_second: float) -> float | None:
        """Return the share of the peak: the time that the FLOPs would take at peak, over the time taken."""
        flops = {"fp32" if "fp32" in name else "bf16": _FLOPS}
        if "int8" in name:
            int8 = _DECODER_FLOPS + _HEAD_FLOPS * ("head" in name)
            flops = {"int8": int8, "bf16": _FLOPS - int8}
        if not flops.keys() <= self._tflops.keys():
            return None
        return tokens_per_second * sum(count / max(self._tflops[key]) / 1e12 for key, count in flops.items())

    def __str__(self) -> str:
        parts = (
            f"{precision} {max(rates):.3f} ({statistics.median(rates):.3f})"
            for precision, rates in self._tflops.items()
        )
        return f"Matmul peak in TFLOP/s, the best (and the median) of one sample a round: {', '.join(parts)}."


def _gpu_tflops(precision: str, side: int = 8192, repeats: int = 10) -> float | None:
    dtype = DTYPES.get(precision, torch.int8)
    if not is_native(dtype, "cuda"):
        return None
    matrix = torch.randn(side, side, device="cuda").to(dtype)
    multiply = torch._int_mm if dtype == torch.int8 else torch.mm
    multiply(matrix, matrix.T)
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        multiply(matrix, matrix.T)
    torch.cuda.synchronize()
    return repeats * 2 * side**3 / (time.perf_counter() - began) / 1e12
