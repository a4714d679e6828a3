"""Whether two passes agree to rounding, judged from a few numbers of each gradient.

Two sets of gradients would not fit beside a run that is short of memory. So each gradient is reduced to a
count sketch, which keeps its norm, and its distance from another, to a few percent.
"""

import math
import random
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

LOSS = "the loss"
_BUCKET_BITS = 10
_BUCKETS = 1 << _BUCKET_BITS
_CHUNK = {"cpu": 1 << 17, "cuda": 1 << 19}  # values in fp32 at a time
_NOISE_FACTOR = 2  # a fast path may be this many times as far off as rounding puts the plain one
_LOSS_NOISE = 0.1  # of a typical gradient's, at least: a single number may be close by chance
_LARGEST_NORM_GAP = 0.5  # which catches a lost gradient even where noise is as large as the gradient
# In multiples of the error that packing leaves on values without outliers. On pretrained models, a typical
# gradient has up to 2 of it and the worst 7, which is up to 4 times the typical one's.
_PACKED_LEAST, _PACKED_TYPICAL, _PACKED_WORST = 4, 8, 16
_PACKED_SPREAD = 8  # the worst gradient's error over the typical one's
_PACKED_CEILING = 0.9  # an unrelated gradient is further off


class Sketches:
    """The loss and the gradients of one pass, by parameter."""

    def __init__(self) -> None:
        self.loss = 0.0
        self.sums: dict[str, torch.Tensor] = {}
        self.sizes: dict[str, int] = {}
        self._keys: torch.Tensor | None = None

    def add(self, name: str, grad: torch.Tensor) -> None:
        """Add a gradient to its sketch. Sketches are linear, so those of micro-batches add up."""
        size, device = _CHUNK[grad.device.type], grad.device
        if self._keys is None:
            generator = torch.Generator(device).manual_seed(0)
            self._keys = torch.randint(2**31 - 1, (size,), generator=generator, device=device).int()
        factors, sums = random.Random(0), grad.new_zeros(2 * _BUCKETS, dtype=torch.float32)
        for part in grad.detach().reshape(-1).split(size):
            # A multiply-shift hash gives each value a bucket and a sign. Drawing them would take far longer.
            hashes = self._keys[: len(part)] * (factors.getrandbits(31) | 1) >> (31 - _BUCKET_BITS)
            sums.index_add_(0, hashes.add_(_BUCKETS), part.float())
        positive, negative = sums.cpu().double().chunk(2)
        self.sums[name], self.sizes[name] = self.sums.get(name, 0) + positive - negative, grad.numel()

    def finish(self, loss: float) -> None:
        self.loss, self._keys = loss, None

    @property
    def are_finite(self) -> bool:
        return math.isfinite(self.loss) and all(each.isfinite().all() for each in self.sums.values())


class Difference(NamedTuple):
    """How far a gradient is from the plain path's, relative to the norm of that."""

    distance: float
    norm_gap: float


class Fault(NamedTuple):
    name: str  # of a parameter, or `LOSS`
    distance: float
    allowed: float

    def __str__(self) -> str:
        what = LOSS if self.name == LOSS else f"the gradient of {self.name}"
        if not math.isfinite(self.distance):
            return f"{what} is not finite"
        return f"{what} is {percent(self.distance)} off, where rounding explains {percent(self.allowed)}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%" if share >= 1e-5 else "under 0.001%"


def squared_norms(plain: Sketches, other: Sketches, names: Sequence[str]) -> tuple[float, float, float]:
    """Return the squared norms of these parameters' gradients in `plain`, in `other`, and of their gap."""
    none = torch.zeros(_BUCKETS, dtype=torch.float64, device="cpu")
    first, second = (torch.cat([none, *(each.sums.get(n, none) for n in names)]) for each in (plain, other))
    return first.square().sum().item(), second.square().sum().item(), (first - second).square().sum().item()


def differences(plain: Sketches, other: Sketches, names: Sequence[str]) -> dict[str, Difference]:
    """Measure how far `other` is from `plain`, in the loss and for each of the parameters `names`."""
    sizes, alike, layers = other.sizes | plain.sizes, defaultdict(list), defaultdict(list)
    for name in (each for each in names if each in sizes):
        # Rounding may send a token to another expert, so a mixture's experts count together.
        pooled = re.sub(r"experts\.\w*\d+", "experts.*", name)
        alike[pooled].append(name)
        layers[pooled.rpartition(".")[0]].append(name)
    gap = abs(other.loss - plain.loss) / (abs(plain.loss) or 1)
    found = {LOSS: Difference(gap, 0)}
    for pooled, members in alike.items():
        expected, actual, distance = (each**0.5 for each in squared_norms(plain, other, members))
        # A gradient may be zero but for rounding, as that of the keys' bias is. Its layer gives it a scale.
        layer = layers[pooled.rpartition(".")[0]]
        share = sum(sizes[name] for name in members) / sum(sizes[name] for name in layer)
        scale = max(expected, (share * squared_norms(plain, plain, layer)[0]) ** 0.5) or actual or 1
        found[pooled] = Difference(distance / scale, abs(actual - expected) / scale)
    return found


def find_fault(
    found: dict[str, Difference], noises: Sequence[dict[str, Difference]], least: float, packing: float
) -> Fault | None:
    """Find the difference that rounding does not explain, and that is nearest to where they all began.

    `noises` are those of plain passes with other rounding errors. `least` is allowed in any case. `packing`
    is the error of the packed activations, if there are any.
    """
    typical = max(map(_median, noises), default=0)
    packing = _allowed_for_packing(packing, _median(found) - typical)
    faults = []
    for name, difference in found.items():
        own = [noise[name] for noise in noises if name in noise] or [Difference(0, 0)]
        noise = max(*(each.distance for each in own), typical * (_LOSS_NOISE if name == LOSS else 1))
        allowed = max(least, _NOISE_FACTOR * noise) + (0 if name == LOSS else packing)
        allowed_gap = max(_LARGEST_NORM_GAP, *(_NOISE_FACTOR * each.norm_gap for each in own))
        if not difference.distance <= allowed:
            faults.append(Fault(name, difference.distance, allowed))
        elif difference.norm_gap > allowed_gap:
            faults.append(Fault(name, difference.norm_gap, allowed_gap))
    # An error spreads to the layers before its own, so of the worst ones, the last is named.
    worst = max((math.inf if math.isnan(each.distance) else each.distance for each in faults), default=0)
    return next((each for each in reversed(faults) if not each.distance < worst / 2), None)


def _median(found: dict[str, Difference]) -> float:
    return statistics.median(each.distance for each in found.values())


def _allowed_for_packing(error: float, typical: float) -> float:
    """Return the distance that packing explains, given the `typical` gradient's.

    Packing moves all gradients about alike. It explains neither one that stands out nor a large shift.
    """
    if typical > _PACKED_TYPICAL * error:
        return min(_PACKED_TYPICAL * error, _PACKED_CEILING)
    return min(max(_PACKED_LEAST * error, _PACKED_SPREAD * typical), _PACKED_WORST * error, _PACKED_CEILING)
