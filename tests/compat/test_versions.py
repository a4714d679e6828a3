"""A PyTorch that has renamed something private does not crash on our patches."""

from datetime import timedelta

import pytest
import torch
import torch._dynamo.eval_frame
import torch._functorch.config

from llm_quant.compat import compiler, cpu_sums, miscompilations


def modules_patched_under(version, monkeypatch):
    modules = set()
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(miscompilations.wrapt, "register_post_import_hook", lambda _, name: modules.add(name))
    miscompilations.mend_compiler.__wrapped__()
    return {name.rpartition(".")[2] for name in modules}


@pytest.mark.parametrize(
    ("version", "modules"),
    [
        ("2.5.1+cu124", {"cpp", "lowering", "codecache"}),
        ("2.11.0", {"cpp", "lowering", "codecache", "higher_order_ops"}),
        ("2.14.1", {"cpp", "codecache"}),
        ("2.15.0a0+git1234", set()),
        ("3.0.0", set()),
    ],
)
def test_the_compiler_is_patched_only_in_versions_with_the_defect(version, modules, monkeypatch):
    assert modules_patched_under(version, monkeypatch) == modules


def test_a_compiler_setting_that_has_gone_is_skipped():
    with compiler.dynamo_settings(no_such_setting=1, cache_size_limit=77):
        assert torch._dynamo.config.cache_size_limit == 77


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


def test_an_operator_that_has_gone_is_skipped(monkeypatch):
    assert all(hasattr(torch.ops.aten, name) for name in cpu_sums._IN_FP32)
    monkeypatch.setattr(cpu_sums, "_IN_FP32", {"_no_such_operator": None})
    assert not cpu_sums.sum_in_fp32_on_cpu.__wrapped__()._op_impls


def test_a_default_timeout_that_has_gone_is_skipped(monkeypatch):
    import llm_quant.compat

    llm_quant.compat.install()
    from llm_quant.compat.sharding import time_out_subgroups

    c10d = torch.distributed.distributed_c10d
    monkeypatch.delattr(c10d, "default_pg_nccl_timeout")
    monkeypatch.setattr(c10d, "default_pg_timeout", None)
    time_out_subgroups(timedelta(seconds=7))
    assert c10d.default_pg_timeout == timedelta(seconds=7) and not hasattr(c10d, "default_pg_nccl_timeout")
