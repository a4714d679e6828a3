"""Stochastic rounding from fp32 to 16 bits, cheap enough to apply to every weight at every step."""

import functools
import hashlib

import torch

from llm_quant.precision.formats.format import FP16

PERIOD = 1 << 16
_LARGEST_NAN = 0x7FFF0000  # of bf16, as the bits of an fp32


def seed_of(key: str, size: int = 7) -> int:
    """A number of `size` bytes that is the same in every process, as Python's own `hash` is not."""
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=size).digest(), "little")


@functools.cache
def _noise_table(length: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(PERIOD, generator=generator, dtype=torch.int32, device="cpu")
    return order.to(device).repeat(length // PERIOD + 1)


def noise(key: str, length: int, device: torch.device) -> torch.Tensor:
    """`length` integers, each uniform below 2**16 over the choice of `key`.

    Drawing random numbers would cost more than the optimizer itself. This is one fixed shuffle of all
    16-bit values, read from an offset that the key hashes to. It has no state, so every replica, and a
    resumed run, rounds alike.
    """
    offset = seed_of(key, size=2)
    return _noise_table(max(PERIOD, 1 << (length - 1).bit_length()), device)[offset : offset + length]


def store_stochastically(target: torch.Tensor, exact: torch.Tensor, key: str) -> None:
    """Write flat fp32 values to a 16-bit tensor so that the expected result is exact. Spoils `exact`."""
    bits = noise(key, len(exact), exact.device)
    if target.dtype == torch.float16:
        target.copy_(FP16.round(exact, bits / PERIOD).where(exact.isfinite(), exact))
        return
    # bf16 is the upper half of fp32: add noise to the lower half, then cut it off.
    target.copy_(as_integers(exact).add_(bits).bitwise_and_(-PERIOD).view(torch.float32))


def as_integers(exact: torch.Tensor) -> torch.Tensor:
    """The bits of fp32 values. A GPU's NaN has every low bit set, so noise would carry it over into -0."""
    integers = exact.view(torch.int32)
    return integers if exact.device.type == "cpu" else integers.clamp(max=_LARGEST_NAN)
