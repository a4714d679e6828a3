"""Counting a step's tokens, and skipping the others, makes the host wait for no GPU."""

import pytest

from tests.null_gpu.test_costs import flags
from tests.null_gpu.test_runs import BF16
from tests.null_gpu.training import ORDINARY, count_steps
from tests.train import TINY
from tests.training.test_chat_runs import masked_rows


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_host_waits_once_a_step(ranks, null_gpus, tmp_path):
    settings = dict(
        BF16, DATA=masked_rows(tmp_path, 4000), BATCH_SIZE=16, gradient_accumulation=2, COMPILE=False
    )
    for steps in null_gpus("H100", ranks).call(count_steps, flags(TINY, settings), 14):
        assert (steps[ORDINARY].whole.waits, steps[ORDINARY].waits_before_update) == (1, 0)
