"""A PyTorch that has renamed something private neither crashes on our patches nor skips them in silence."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch._dynamo.eval_frame
import torch._functorch.config
from torch.utils.checkpoint import checkpoint

from llm_quant import notices
from llm_quant.compat import autograd, compiler, cpu_sums, fsdp, miscompilations


def import_hooks_under(version, monkeypatch):
    hooks = []
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(miscompilations.wrapt, "register_post_import_hook", lambda *hook: hooks.append(hook))
    miscompilations.mend_compiler.__wrapped__()
    return hooks


@pytest.mark.parametrize(
    ("version", "modules"),
    [
        ("2.5.1+cu124", {"cpp", "lowering", "codecache"}),
        ("2.11.0", {"cpp", "lowering", "codecache", "higher_order_ops", "utils"}),
        ("2.14.1", {"cpp", "codecache"}),
    ],
)
def test_the_compiler_is_patched_only_in_versions_with_the_defect(version, modules, monkeypatch):
    assert {name.rpartition(".")[2] for _, name in import_hooks_under(version, monkeypatch)} == modules


@pytest.mark.parametrize("version", ["2.15.0a0+git1234", "3.0.0"])
def test_a_newer_compiler_gets_a_warning_and_no_patch(version, monkeypatch):
    ((hook, _),) = import_hooks_under(version, monkeypatch)
    with notices.held_back() as said:
        hook(None)  # a patch would fail to find its function there
    assert len(said) == 1 and version in said[0]


def test_a_compiler_setting_that_has_gone_is_skipped_with_one_warning():
    with notices.held_back() as said:
        for _ in range(2):
            with compiler.dynamo_settings(no_such_setting=1, cache_size_limit=77):
                assert torch._dynamo.config.cache_size_limit == 77
    assert len(said) == 1 and "no_such_setting" in said[0]


def test_this_torch_has_every_setting_that_we_change():
    dynamo, aot = torch._dynamo.config, torch._functorch.config
    with compiler.compiler_settings(torch.device("cpu")), compiler.keeping_saved_tensors():
        assert dynamo.cache_size_limit == 128 and dynamo.optimize_ddp is False
        assert not aot.ban_recompute_materialized_backward and not aot.donated_buffer


@pytest.mark.parametrize("name", ["_maybe_set_eval_frame", "skip_code"])
def test_code_counts_as_compiled_where_its_calls_cannot_be_seen(name, monkeypatch):
    monkeypatch.delattr(torch._dynamo.eval_frame, name)
    with compiler.noting_compiled_calls() as calls:
        assert calls == [True]


def test_an_operator_that_has_gone_is_skipped_with_a_warning(monkeypatch):
    assert all(hasattr(torch.ops.aten, name) for name in cpu_sums._IN_FP32)
    monkeypatch.setattr(cpu_sums, "_IN_FP32", {"_no_such_operator": None})
    with notices.held_back() as said:
        assert not cpu_sums.sum_in_fp32_on_cpu.__wrapped__()._op_impls
    assert len(said) == 1 and "_no_such_operator" in said[0]


def test_an_fsdp_that_would_not_call_our_reduction_is_an_error():
    with pytest.raises(AttributeError, match="_comm_hook"):
        fsdp.replace_reduction(SimpleNamespace(), print)


def test_a_saved_value_that_has_gone_does_not_pass_for_none():
    node = torch.ones(2, requires_grad=True).sum().grad_fn
    assert autograd.saved_by(node, "dim", None) is None
    with pytest.raises(AttributeError):
        autograd.saved_by(node, "weight")


def test_this_torch_shows_that_checkpoint_is_saving_its_input():
    x, calls = torch.ones(2, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda _: calls.append(autograd.checkpoint_call()), print):
        checkpoint(torch.sin, x, use_reentrant=False)
        x.cos()
    (function, (argument,)), elsewhere = calls[-2:]
    assert function is torch.sin and argument is x and elsewhere is None


def test_a_default_timeout_that_has_gone_is_skipped(monkeypatch):
    import llm_quant.compat

    llm_quant.compat.install()
    from llm_quant.compat.sharding import time_out_subgroups

    c10d = torch.distributed.distributed_c10d
    monkeypatch.delattr(c10d, "default_pg_nccl_timeout")
    monkeypatch.setattr(c10d, "default_pg_timeout", None)
    time_out_subgroups(timedelta(seconds=7))
    assert c10d.default_pg_timeout == timedelta(seconds=7) and not hasattr(c10d, "default_pg_nccl_timeout")
