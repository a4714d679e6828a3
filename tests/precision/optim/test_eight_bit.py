"""Where bitsandbytes is missing. tests/test_bundle.py trains in such an environment."""

import sys

import pytest
import torch

from llm_quant.errors import InputError
from llm_quant.precision import Adam
from tests.train import train


@pytest.fixture(autouse=True)
def _missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)


def test_a_run_that_asks_for_it_is_refused_before_it_begins(tmp_path, capsys):
    train(tmp_path / "run", {"optimizer.type": "AdamW8bit"}, code=2)
    (message,) = capsys.readouterr().err.splitlines()
    assert "pip install bitsandbytes" in message and not (tmp_path / "run").exists()


def test_so_is_the_optimizer_in_a_loop_of_ones_own():
    weight = torch.ones(4096, requires_grad=True)
    weight.grad = torch.ones(4096)
    with pytest.raises(InputError, match="needs bitsandbytes"):
        Adam([weight], eight_bit=True).step()
