"""What the update of stored weights asks of a GPU. Triton compiles its kernels here."""

import pytest

from tests.null_gpu.test_costs import flags
from tests.null_gpu.test_runs import BF16
from tests.null_gpu.training import ORDINARY, count_steps
from tests.train import TINY

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("grid", "optimizer"),
    [
        ("int8", "AdamW4bit"),
        pytest.param("int4", "AdamW", marks=pytest.mark.full),
        pytest.param("q4_0", "Muon4bit", marks=pytest.mark.full),
        pytest.param("q8_0", "Muon", marks=pytest.mark.full),
    ],
)
def test_the_updates_launches_do_not_grow_with_the_depth(grid, optimizer, null_gpus):
    gpus, settings = null_gpus("H100"), {**BF16, "STORED_WEIGHTS": grid, "optimizer.type": optimizer}
    shallow, deep = (
        gpus.call(count_steps, flags(TINY, {**settings, "COMPILE": False, "model.depth": depth}))[0][ORDINARY]
        for depth in (2, 4)
    )
    assert "is not used" not in gpus.output
    if optimizer.startswith("Muon"):  # which copies each of a block's 6 matrices out of their stack
        assert deep.update.launches - shallow.update.launches <= 2 * 6
    else:
        assert deep.update.launches == shallow.update.launches <= 24
        assert (deep.whole.waits, deep.waits_before_update) == (1, 0)
