"""A model that its user compiles, with no option of ours, has the plain gradients under every PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from llm_quant.precision import RECIPES, Quantizer, apply_quantization
from llm_quant.precision.formats import quantizer
from tests.models.tools import tiny_gpt, tokens
from tests.precision.tools import SERVING, relative_error

pytestmark = [pytest.mark.slow, pytest.mark.each_torch]


@pytest.fixture(autouse=True)
def _nothing_compiled_or_cached():
    torch.compiler.reset()
    with torch._inductor.config.patch(compile_threads=1, fx_graph_cache=False):
        yield
    torch.compiler.reset()


def assert_same_gradients(model, compiled, *inputs, tolerance=1e-4):
    wanted = [each for each in (*inputs, *model.parameters()) if each.requires_grad]
    found = []
    for forward in (model, compiled):
        torch.manual_seed(0)
        output = forward(*inputs)
        found.append(torch.autograd.grad(output, wanted, torch.arange(output.numel()).cos().view_as(output)))
    for expected, actual in zip(*found, strict=True):
        assert relative_error(actual, expected) < tolerance


def with_recipe(name, inputs=48, outputs=72):
    model = nn.Sequential(nn.Linear(inputs, outputs))
    apply_quantization(model, name)
    if (history := model[0].quant_state.history) is not None:
        history.is_stepped = True  # so that both passes have the same scales
    return model


@pytest.mark.parametrize("name", [name for name in RECIPES if name not in SERVING])
def test_every_recipe_at_sizes_that_fill_no_block(name, monkeypatch):
    # The compiler may draw in another order, so stochastic rounding gets noise that is not drawn.
    monkeypatch.setattr(quantizer, "_noise_like", lambda values: torch.full_like(values, 0.3))
    model = with_recipe(name)
    compiled = torch.compile(model, fullgraph=True, options={"fallback_random": True})
    # A value that lies on the edge of two codes may fall on the other side.
    assert_same_gradients(model, compiled, torch.randn(75, 48, requires_grad=True), tolerance=0.01)


@pytest.mark.parametrize("name", ["mxfp8", pytest.param("nvfp4", marks=pytest.mark.full)])
def test_a_second_number_of_tokens_which_the_compiler_then_leaves_open(name, monkeypatch):
    monkeypatch.setattr(quantizer, "_noise_like", lambda values: torch.full_like(values, 0.3))
    model = with_recipe(name)
    compiled = torch.compile(model, fullgraph=True)
    for count in (75, 90, 41):
        assert_same_gradients(model, compiled, torch.randn(count, 48, requires_grad=True), tolerance=0.01)


def test_a_repeated_token_gets_all_its_gradients_on_one_thread():
    model = nn.Embedding(8, 48)
    assert torch.get_num_threads() == 1
    assert_same_gradients(model, torch.compile(model), torch.randint(8, (3, 25)))


def test_a_whole_gpt_with_its_loss():
    model = tiny_gpt(depth=1)
    assert_same_gradients(model, torch.compile(model, backend="aot_eager"), tokens(), tokens())


def test_another_library_s_function_that_works_in_place():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone().mul_(2)

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    class Layer(nn.Linear):
        def forward(self, x):
            return Doubled.apply(F.linear(x, self.weight, self.bias))

    model = Layer(8, 8)
    assert_same_gradients(model, torch.compile(model, backend="aot_eager", fullgraph=True), torch.randn(4, 8))


def test_a_row_keeps_the_part_after_its_last_whole_block():
    def rounded(matrix):
        return Quantizer("e4m3", 32, "pow2").round(matrix).dequantize().bfloat16()

    matrix = torch.randn(64, 48, dtype=torch.bfloat16)
    assert torch.compile(rounded, dynamic=False)(matrix).equal(rounded(matrix))


def test_bf16_weights_between_two_codes_get_the_same_one():
    def codes(matrix):
        return RECIPES["int4_qat"].weights.round(matrix).values

    matrix = torch.randn(512, 32, dtype=torch.bfloat16)
    assert torch.compile(codes, dynamic=False)(matrix).equal(codes(matrix))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "q4_0" else pytest.mark.full) for name in SERVING]
)
def test_a_servers_grid_gets_the_same_codes_and_scales(name):
    def rounded(matrix):
        operands = [each.round(matrix) for each in RECIPES[name].quantizers.values()]
        return [(each.values, each.scales) for each in operands]

    matrix = torch.randn(512, 300, dtype=torch.bfloat16) * 0.05
    compiled = torch.compile(rounded, dynamic=False, fullgraph=True)
    torch.testing.assert_close(compiled(matrix), rounded(matrix), rtol=0, atol=0)


def test_code_that_was_cached_without_the_patches_is_not_used():
    from torch._inductor.codecache import FxGraphHashDetails

    graph = torch.fx.symbolic_trace(nn.ReLU())
    assert "llm_quant_revision" in vars(FxGraphHashDetails(graph, [], {}, []))
