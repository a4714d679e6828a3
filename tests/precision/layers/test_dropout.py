import pytest
import torch

from llm_quant.precision.layers.dropout import Dropout

ROWS, COLUMNS = 1024, 768


def kept(probability):
    return Dropout(probability)(torch.ones(ROWS, COLUMNS)) != 0


@pytest.mark.parametrize("probability", [0.01, 0.1, 0.5, 0.9])
def test_rows_and_columns_lose_as_many_as_by_coin_tosses(probability):
    mask = kept(probability).double()
    variance = probability * (1 - probability)
    assert abs(1 - mask.mean() - probability) < 4 * (variance / mask.numel()) ** 0.5
    assert mask.sum(1).var() == pytest.approx(COLUMNS * variance, rel=0.2)
    assert mask.sum(0).var() == pytest.approx(ROWS * variance, rel=0.2)


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_neither_rows_nor_columns_nor_calls_are_correlated(probability):
    mask = kept(probability).float()
    for each in (mask, mask.T):
        pairs = torch.corrcoef(each)[~torch.eye(len(each), dtype=torch.bool)]
        assert pairs.std() == pytest.approx(each.shape[1] ** -0.5, rel=0.02)
        assert pairs.abs().max() < 0.3
    assert torch.corrcoef(torch.stack([mask.flatten(), kept(probability).flatten()]))[0, 1].abs() < 0.005


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_gradient_passes_where_the_value_did_and_no_mask_is_kept(dtype):
    x, saved = torch.ones(4, 16, 32, dtype=dtype, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        y = Dropout(0.75)(x)
    y.sum().backward()
    assert y.dtype == dtype and y.unique().tolist() == [0, 4] and x.grad.equal(y)
    assert sum(each.numel() for each in saved) == 4 * 16 + 32


def test_nothing_is_dropped_in_evaluation():
    assert Dropout(0.5).eval()(torch.ones(8, 8)).eq(1).all()
