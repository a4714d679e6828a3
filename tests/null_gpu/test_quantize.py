"""Each stage of `quantize` keeps its tensors on one device. What needs real values is stood in for."""

from unittest import mock

import pytest
import torch

from tests.experiments.quantize.commands import arguments, report_in, tiny
from tests.null_gpu.training import run_command


def solved(matrix, other=None, **_):
    """Stands in for cuSOLVER, which the null GPU lacks."""
    assert matrix.is_cuda and (other is None or other.is_cuda)
    return (matrix if other is None else other).clone()


def quantize_without_values(argv):
    from llm_quant.experiments.quantize import stages

    calibrate, isfinite = stages.calibrate, torch.Tensor.isfinite

    def calibrate_in_vain(*given):
        with (
            mock.patch.multiple(torch.linalg, cholesky=solved, solve_triangular=solved),
            mock.patch.object(torch, "cholesky_solve", lambda pull, factor: solved(factor, pull)),
            mock.patch.object(torch.Tensor, "isfinite", lambda x: isfinite(x if x.dim() else torch.ones(()))),
            mock.patch("llm_quant.serving.calibration.gptq._column_order", lambda x, _: torch.arange(len(x))),
        ):
            assert calibrate(*given)
        return lambda name: None

    with (
        mock.patch.object(stages, "calibrate", calibrate_in_vain),
        mock.patch.object(stages.Stages, "take_run"),  # whose scales are whatever the memory held
    ):
        return run_command(argv)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "recipe", "flags"), [("gpt2", "iq4_nl", ["--size=45kB"]), ("their qwen2", "w8a8", [])]
)
def test_quantize_runs_on_a_gpu(family, recipe, flags, null_gpus, tmp_path):
    gpu, argv = null_gpus("H100"), arguments(tiny(family), tmp_path, "--tokens=1024", *flags, recipe=recipe)
    assert gpu.call(quantize_without_values, argv) == [0], gpu.output
    assert report_in(tmp_path)["distillation_tokens"] == 1024
