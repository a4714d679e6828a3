import pytest
import torch

from llm_quant.precision import Muon
from llm_quant.precision import triton as our_kernels
from tests.precision.optim.test_muon import steps
from tests.precision.tools import relative_error

SHAPES = [(64, 64), (30, 35)]  # the second ends within a block of codes


@pytest.mark.parametrize(
    ("dtype", "options", "error"),
    [
        (torch.float32, dict(nesterov=False), 1e-6),
        (torch.bfloat16, {}, 0.006),
        (torch.float16, dict(eight_bit=True), 0.015),
        (torch.bfloat16, dict(four_bit=True), 0.25),
    ],
)
def test_the_kernel_keeps_the_momentum_that_the_plain_update_does(dtype, options, error, device, monkeypatch):
    def momenta(optimizer):
        return torch.cat(
            [optimizer.unpack_state(each)["momentum"].float() for each in optimizer.state.values()]
        )

    moved, ours = steps(Muon, dtype, device, SHAPES, count=3, momentum=0.8, **options)
    assert all(map(ours._has_momentum_kernel, ours.matrices))
    monkeypatch.setattr(our_kernels, "DEVICE_TYPE", "none")
    expected, exact = steps(
        Muon, torch.float32, device, SHAPES, 3, momentum=0.8, nesterov="nesterov" not in options
    )
    found, wanted = momenta(ours), momenta(exact)
    assert relative_error(found, wanted) < error and found @ wanted / (wanted @ wanted) == pytest.approx(
        1, abs=0.01
    )
    assert relative_error(moved, expected) < 0.06 + error
