import pytest
import torch

from llm_quant.precision import Quantizer
from llm_quant.training.build.compilation import inductor_options


@pytest.mark.slow
@pytest.mark.each_torch
@pytest.mark.parametrize("columns", [48, 64])
def test_a_compiled_row_keeps_the_part_after_its_last_whole_block(columns):
    def rounded(matrix):
        return Quantizer("e4m3", 32, "pow2").round(matrix).dequantize().bfloat16()

    matrix = torch.randn(64, columns, dtype=torch.bfloat16)
    options = inductor_options(matrix.device) | {"fx_graph_cache": False}
    assert torch.compile(rounded, dynamic=False, options=options)(matrix).equal(rounded(matrix))
