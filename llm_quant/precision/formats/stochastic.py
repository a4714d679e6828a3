"""Stochastic rounding from fp32 to 16 bits, cheap enough to apply to every weight at every step."""

import functools
import hashlib

import torch

from llm_quant.precision.formats.format import FP16

PERIOD = 1 << 16
_LARGEST_NAN = 0x7FFF0000  # of bf16, as the bits of an fp32


def seed_of(key: str, size: int = 7) -> int:
    """Hash `key` to a number of `size` bytes. Unlike Python's `hash`, it is the same in every process."""
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=size).digest(), "little")


@functools.cache
def _noise_table(length: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(PERIOD, generator=generator, dtype=torch.int32, device="cpu")
    return order.to(device).repeat(length // PERIOD + 1)


def noise(key: str, length: int, device: torch.device) -> torch.Tensor:
    """Return `length` integers, each uniform below 2**16 over the choice of `key`.

    Drawing random numbers would cost more than the optimizer itself. This is one fixed shuffle of all
    16-bit values, read from an offset that the key hashes to. It has no state, so every replica, and a
    resumed run, rounds alike.
    """
    offset = seed_of(key, size=2)
    return _noise_table(max(PERIOD, 1 << (length - 1).bit_length()), device)[offset : offset + length]


def store_stochastically(target: torch.Tensor, exact: torch.Tensor, bits: torch.Tensor) -> None:
    """Round fp32 values into a 16-bit tensor without bias, by `bits` of `noise`. This overwrites `exact`."""
    if target.dtype == torch.float16:
        target.copy_(FP16.round(exact, bits / PERIOD).where(exact.isfinite(), exact))
        return
    integers = exact.view(torch.int32)
    if exact.device.type != "cpu":  # a GPU's NaN has every low bit set, so noise would carry it over into -0
        integers = integers.clamp(max=_LARGEST_NAN)
    # bf16 is the upper half of fp32: add noise to the lower half, then cut it off.
    target.copy_(integers.add_(bits).bitwise_and_(-PERIOD).view(torch.float32))
