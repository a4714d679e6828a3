"""Which recipe each layer gets, by default and under --size."""

import dataclasses

import pytest
import torch

from llm_quant.checkpoints.export import export
from llm_quant.experiments.quantize.layers import Layers, as_quantization
from llm_quant.experiments.quantize.task import Request, Task
from llm_quant.inference.load import load_model
from llm_quant.precision.recipes.choices import parse_quantization_flags
from tests.experiments.quantize.commands import tiny
from tests.serving.gguf import samples
from tests.train import TEXT


def recipes(name, *flags, **settings):
    layers = Layers(samples.model(name, **settings).spec, parse_quantization_flags(list(flags)))
    chosen = {layer: recipe.name for layer, recipe in layers.assignment().items() if recipe}
    others = {name for layer, name in chosen.items() if layer not in (layers.embedding, layers.head)}
    return chosen.get(layers.embedding), chosen.get(layers.head), *others


def test_the_embedding_and_the_head():
    assert recipes("gpt2", "q4_0") == ("q8_0", "q8_0", "q4_0")
    assert recipes("neox", "iq4_nl") == ("iq4_nl", "q8_0", "iq4_nl")
    assert recipes("neox", "q4_0", width=256) == ("q4_0", "q5_0", "q4_0")
    assert recipes("neox", "q8_0", width=256) == ("q8_0", "q8_0", "q8_0")
    assert recipes("neox", "tq2_0")[0] == "iq4_nl"
    assert recipes("their qwen2", "q4_0", "head=q5_0") == ("q5_0", "q5_0", "q4_0")
    assert recipes("llama", "q4_0", "head=none") == (None, None, "q4_0")
    assert recipes("llama", "w8a8") == (None, None, "w8a8")


def task_with(tmp_path, recipe, size, *flags):
    return Task(
        Request(
            str(tiny("gpt2" if "q4" in recipe else "llama")),
            str(TEXT),
            [recipe, *flags],
            tmp_path,
            0,
            size,
            [],
        ),
        ranks=1,
    )


def spend(task, model=None):
    rungs = task.budget.choose(model or load_model(task.source), task.text.calibration, lambda _: None)
    return task.budget.assignment(rungs)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["iq4_nl", "w4a16(group_size=32)"])
def test_a_size_is_nearly_filled_and_never_exceeded(tmp_path, recipe):
    plain = task_with(tmp_path, recipe, None)
    default = plain.size_of(plain.layers.assignment())
    for extra in (0, 3000, 7000):
        task = task_with(tmp_path, recipe, default + extra)
        source = dataclasses.replace(task.source, quantization=as_quantization(spend(task)))
        path = tmp_path / f"{extra}{task.served.suffix}"
        assert (
            default + extra - 2500
            < export(source, path, format=task.format, dtype=task.dtype)
            <= default + extra
        )


def test_a_size_with_room_to_spare_gives_8_bits_and_says_so(tmp_path, caplog):
    task = task_with(tmp_path, "q4_0", 10**9)
    assert {recipe.name for recipe in spend(task).values() if recipe} == {"q8_0"}
    assert "more than is needed" in caplog.text


@pytest.mark.slow
def test_the_bits_go_to_the_layer_that_suffers_and_named_layers_keep_theirs(tmp_path):
    plain = task_with(tmp_path, "q4_0", None)
    size = plain.size_of(plain.layers.assignment()) + 2200

    def widened(block, *flags):
        task = task_with(tmp_path, "q4_0", size, *flags)
        model = load_model(task.source)
        with torch.no_grad():  # the same function, but one input's weights now dwarf the rest of their block
            model.blocks[block].norm2.weight[0] /= 100
            model.blocks[block].norm2.bias[0] /= 100
            model.blocks[block].mlp.linear_1.weight[:, 0] *= 100
        return {layer.name for layer, recipe in spend(task, model).items() if recipe.name == "q8_0"}

    assert "blocks.0.mlp.linear_1" in widened(0) - widened(1)
    assert "blocks.0.mlp.linear_1" not in widened(0, "blocks.0.mlp=q4_0")
