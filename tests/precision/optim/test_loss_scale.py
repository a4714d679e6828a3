import torch

from llm_quant.precision import LossScaler


def scales(scaler, overflows):
    found = []
    for overflowed in overflows:
        scaler.update(bool(overflowed))
        found.append(scaler.scale)
    return found


def test_the_scale_moves_as_torchs_does():
    overflows = (torch.rand(200) < 0.2).float()
    scale, good_steps, expected = torch.tensor(2.0**16), torch.tensor(0, dtype=torch.int32), []
    for overflowed in overflows:
        torch._amp_update_scale_(scale, good_steps, overflowed, 2.0, 0.5, 3)
        expected.append(scale.item())
    assert scales(LossScaler(growth_interval=3), overflows) == expected


def test_the_scale_stays_within_its_limits():
    scaler = LossScaler(initial_scale=4, min_scale=2, max_scale=8, growth_interval=1)
    assert scales(scaler, [0, 0, 1, 1, 1]) == [8, 8, 4, 2, 2]


def test_hysteresis_forgives_overflows_and_is_renewed_by_growth():
    scaler = LossScaler(initial_scale=16, hysteresis=2, growth_interval=2)
    assert scales(scaler, [1, 0, 1, 1, 0, 0, 1, 1]) == [16, 16, 8, 4, 4, 8, 8, 4]
