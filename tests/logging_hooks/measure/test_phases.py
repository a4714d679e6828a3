import copy
import json

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from logging_hooks import PhaseHook, TraceHook, paused, record, run_summary, timeline
from logging_hooks.compat import time_waits
from logging_hooks.measure.phases import PHASES
from logging_hooks.timeline import WAITING, Timeline, phase
from tests.logging_hooks.tools import (
    Collect,
    EachStep,
    FakeTime,
    StallingTime,
    TinyGPT,
    batches,
    fail_at,
    fit,
    launch,
    make_trainer,
    report_error,
)
from tests.ranks import run_ranks


@pytest.fixture
def clock(monkeypatch):
    fake = FakeTime()
    for module in (timeline, record):
        monkeypatch.setattr(module, "perf_counter", fake)
    return fake


def times(row):
    return {name[5:-2]: value for name, value in row.items() if name.startswith("time/")}


class Slow(list):
    def __init__(self, items, wait):
        super().__init__(items)
        self.wait = wait

    def __iter__(self):
        for item in super().__iter__():
            self.wait()
            yield item


def test_each_phase_of_a_stock_trainer_gets_its_own_time_and_no_other(clock):
    trainer = make_trainer(model := TinyGPT())
    model.register_forward_hook(lambda *_: clock.advance(2))
    model.blocks[0].weight.register_hook(lambda _: clock.advance(4))
    trainer.engine.optimizer.optim.register_step_post_hook(lambda *_: clock.advance(8))

    def work(trainer, step):
        clock.advance(16)
        with paused(trainer, "checkpoint"), phase("forward"):
            clock.advance(100 * step)

    hooks = [EachStep(work), PhaseHook(), sink := Collect()]
    trainer.fit(Slow(batches(5), lambda: clock.advance(1)), epochs=1, hooks=hooks)
    expected = {"batch": 1, "forward": 2, "backward": 4, "optimizer": 8, "hooks": 16}
    assert [times(row) for row in sink.rows] == [{**expected, "checkpoint": 100 * i} for i in range(1, 6)]
    assert sink.column("step_time_s") == [31] * 5
    phases = run_summary(trainer)["phases"]
    assert phases["seconds"] == {**expected, "trainer": 0}
    assert (phases["steps"], phases["checkpoint_s"], phases["overhead"]) == (2, 300, 16 / 31)
    assert "slowest_rank" not in phases


def test_time_in_no_phase_is_not_handed_to_one(clock):
    line = Timeline(on_gpu=False)
    clock.advance(5)
    line.enter("forward")
    clock.advance(1)
    assert line.lap() == {"forward": 1}
    clock.advance(2)
    line.leave()
    clock.advance(5)
    assert line.lap() == {"forward": 2}


@pytest.mark.parametrize("hooks", [(), (fail_at(2),)], ids=["finished", "failed"])
def test_nothing_stays_wrapped(hooks, tmp_path):
    trainer = make_trainer()
    try:
        fit(TraceHook(tmp_path, skip=1), *hooks, trainer=trainer)
    except RuntimeError:
        report_error(trainer)
    assert Timeline.active is None and not torch.autograd._profiler_enabled()
    assert "step" not in vars(trainer.engine) and "_call_hooks" not in vars(trainer)
    assert not trainer.engine.model._forward_hooks and not trainer.engine.model._forward_pre_hooks


def test_a_copy_of_the_model_taken_during_a_run_computes_with_its_own_weights():
    copies, tokens = [], torch.arange(4)
    fit(PhaseHook(), EachStep(lambda trainer, step: copies.append(copy.deepcopy(trainer.engine.model))))
    assert not copies[0](tokens).equal(copies[-1](tokens))


def test_phases_are_nvtx_ranges(monkeypatch):
    started, ended = [], []
    monkeypatch.setattr(torch.version, "cuda", "12.4")
    monkeypatch.setattr(torch.cuda.nvtx, "range_start", lambda name: started.append(name) or len(started) - 1)
    monkeypatch.setattr(torch.cuda.nvtx, "range_end", ended.append)
    fit(PhaseHook(), steps=2)
    assert [started.count(name) for name in ("batch", "forward", "backward")] == [2, 2, 2]
    assert sorted(ended) == list(range(len(started)))


def test_a_trace_holds_the_phases_and_the_table_agrees_with_it(tmp_path):
    summary = run_summary(fit(TraceHook(tmp_path, skip=4, steps=2), steps=9))
    events = json.loads((tmp_path / "trace-rank0.json").read_text())["traceEvents"]
    names = [event["name"] for event in events]
    assert names.count("forward") == names.count("backward") == 2
    assert all(event["dur"] > 0 for event in events if event["name"] in PHASES)
    operators = summary["operators"]
    assert len(operators) == 15 and not {each["name"] for each in operators} & set(PHASES)
    assert all(each["calls"] == names.count(each["name"]) / 2 for each in operators if "mm" in each["name"])
    assert sorted(operators, key=lambda each: -each["seconds"]) == operators
    assert summary["phases"]["steps"] == 3  # the 4th, 8th and 9th: the 7th began under the profiler


def test_a_trace_that_begins_in_the_warm_up_leaves_none_of_it_in_the_means(clock, tmp_path):
    summary = run_summary(fit(clock.steps_take(100, *[1] * 6), TraceHook(tmp_path, skip=1, steps=3), steps=7))
    assert (summary["phases"]["steps"], summary["phases"]["step_time_s"]) == (2, 1)


@pytest.mark.parametrize(("steps", "is_traced"), [(2, False), (3, False), (4, True)])
def test_a_short_run_traces_what_it_has(tmp_path, capsys, steps, is_traced):
    summary = run_summary(fit(TraceHook(tmp_path, skip=3, steps=5), steps=steps))
    assert ("operators" in summary) == (tmp_path / "trace-rank0.json").exists() == is_traced
    assert ("No step was traced" in capsys.readouterr().err) != is_traced


def train_with_a_slow_rank(file):
    time = StallingTime(file).install()
    rank, wait = launch(), vars(dist.Work)["wait"]
    model = TinyGPT()
    model.register_forward_hook(lambda *_: time.stall() if rank else None)
    fit(PhaseHook(), sink := Collect(), trainer=make_trainer(DistributedDataParallel(model)), steps=2)
    assert vars(dist.Work)["wait"] is wait
    return None if rank else (sink.rows, sink.closed[0][0])


@pytest.mark.slow
def test_a_stock_trainer_names_the_rank_that_ddp_waits_for(tmp_path):
    (rows, summary), _ = run_ranks(train_with_a_slow_rank, 2, tmp_path / "stalls")
    assert [row["time/slowest_rank"] for row in rows] == [1, 1]
    waiting, slow = summary["phases"]["seconds_by_rank"]
    assert slow["forward"] >= StallingTime.STALL and max(waiting, key=waiting.get) == "all_reduce"


def wait_as_compiled_code_does(file):
    time = StallingTime(file).install()
    rank, operators = launch(), torch.ops._c10d_functional
    line = Timeline.active = Timeline(on_gpu=False)
    with time_waits(phase(WAITING), on_gpu=False), phase("forward"):
        if rank:
            time.stall()
        total = operators.wait_tensor(operators.all_reduce(torch.ones(1), "sum", dist.group.WORLD.group_name))
    return total.item(), line.lap()


@pytest.mark.slow
def test_a_wait_inside_a_compiled_block_is_no_work(tmp_path):
    (total, waiting), (_, slow) = run_ranks(wait_as_compiled_code_does, 2, tmp_path / "stalls")
    assert (
        total == 2 and min(waiting["all_reduce"], slow["forward"]) >= StallingTime.STALL > waiting["forward"]
    )


def communicate_without_calling_wait(file):
    time = StallingTime(file).install()
    rank, one, two = launch(), torch.ones(1), torch.ones(2)
    line = Timeline.active = Timeline(on_gpu=False)
    with time_waits(phase(WAITING), on_gpu=False), phase("forward"):
        if rank:
            time.stall()
        dist.monitored_barrier()  # it blocks within the call, as NCCL's collectives do
        at_barrier, unseen = line.lap(), []
        for collective, *arguments in [
            (dist.all_reduce, one),
            (dist.broadcast, one, 0),
            (dist.reduce, one, 0),
            (dist.all_gather, [one.clone(), one.clone()], one),
            (dist.all_gather_into_tensor, two, one),
            (dist.reduce_scatter_tensor, one, two),
            (dist.all_to_all_single, two.clone(), two),
            (dist.barrier,),
        ]:
            line.lap()
            work = collective(*arguments, async_op=True)
            if "all_reduce" not in line.lap():
                unseen.append(collective.__name__)
            work.wait()
    return at_barrier, unseen


@pytest.mark.slow
@pytest.mark.each_torch
def test_time_inside_a_collectives_own_call_is_no_work(tmp_path):
    (waiting, unseen), (slow, _) = run_ranks(communicate_without_calling_wait, 2, tmp_path / "stalls")
    assert min(waiting["all_reduce"], slow["forward"]) >= StallingTime.STALL > waiting["forward"]
    assert unseen == []


@pytest.mark.gpu
def test_a_gpu_is_timed_where_it_works_and_not_where_the_host_waits():
    line = Timeline(on_gpu=True)
    line.enter("forward")
    torch.cuda._sleep(10**9)
    line.leave()
    line.enter("trainer")
    torch.cuda.synchronize()
    line.leave()
    seconds = line.lap()
    assert seconds["forward"] > 10 * seconds["trainer"]
