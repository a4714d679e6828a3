from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from logging_hooks import compat


def wrap(method):
    return lambda: f"timed {method()}"


def test_patches_to_torchs_classes_are_undone_exactly_even_by_an_error():
    classes = (dist.ProcessGroup, dist.Work, torch.cuda.Stream)
    before = [dict(vars(each)) for each in classes]
    with pytest.raises(KeyError), compat.time_waits(lambda wait: lambda *args: wait(*args), on_gpu=False):
        assert all(dict(vars(each)) != own for each, own in zip(classes, before, strict=True))
        raise KeyError
    assert [dict(vars(each)) for each in classes] == before


def test_a_patched_instance_gets_its_own_method_back():
    class Engine:
        def step(self):
            return "step"

    engine, trainer = Engine(), SimpleNamespace(own=lambda: "own")
    with compat._wrapping((engine, "step", wrap), (trainer, "own", wrap)):
        assert (engine.step(), trainer.own()) == ("timed step", "timed own")
    assert not vars(engine) and trainer.own() == "own"
