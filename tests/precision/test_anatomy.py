"""Which modules of a model are its blocks."""

from torch import nn

from llm_quant.precision.anatomy import blocks_of


def test_blocks_are_those_that_the_model_names_or_else_those_of_its_lists():
    first, second, expert, head = (nn.Linear(2, 2) for _ in range(4))
    first.experts = nn.ModuleList([expert])
    model = nn.ModuleDict(dict(layers=nn.ModuleList([first, nn.ReLU(), second]), head=nn.Sequential(head)))
    assert blocks_of(model) == {first, second, expert}
    model.blocks = nn.Sequential(first, second)
    assert blocks_of(model) == {first, second}
    assert blocks_of(model, in_any_list=True) == {first, second, expert, head}
