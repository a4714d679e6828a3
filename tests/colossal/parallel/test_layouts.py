"""Each layout, on real processes, against one process. docs/parallel.md has the table that this runs."""

import re
from pathlib import Path

import pytest
import torch

from tests.train import DROPOUT, train, with_hook

GLOBAL_BATCH = 16
BASE = {
    "gradient_accumulation": 2,
    "clip_grad_norm": 0.5,
    "BATCH_SIZE": GLOBAL_BATCH // 2,
    "optimizer.lr": 3e-3,
}


def layout(ranks, tensor=1, mode="1d", pipeline=1, zero=0, depth=1):
    data = ranks // tensor // pipeline
    parallel = dict(pipeline=pipeline, tensor=dict(size=tensor, mode=mode, depth=depth))
    settings = {**BASE, "BATCH_SIZE": BASE["BATCH_SIZE"] // data, "parallel": parallel}
    return ranks, {**settings, "zero": dict(stage=zero)}


LAYOUTS = {
    "data parallel": layout(2),
    "ZeRO 1": layout(2, zero=1),
    "ZeRO 2": layout(2, zero=2),
    "ZeRO 3": layout(2, zero=3),
    "tensor 1D": layout(2, tensor=2),
    "pipeline": layout(2, pipeline=2),
    "tensor 1D × pipeline": layout(4, tensor=2, pipeline=2),
    "tensor 1D × data": layout(4, tensor=2),
    "pipeline × data": layout(4, pipeline=2),
    "tensor 1D × ZeRO 1": layout(4, tensor=2, zero=1),
    "tensor 1D × ZeRO 2": layout(4, tensor=2, zero=2),
    "pipeline × ZeRO 1": layout(4, pipeline=2, zero=1),
    "tensor 2D": layout(4, tensor=4, mode="2d"),
    "tensor 2.5D": layout(4, tensor=4, mode="2.5d"),
    "tensor 2.5D, depth 2": layout(8, tensor=8, mode="2.5d", depth=2),
    "tensor 3D": layout(8, tensor=8, mode="3d"),
    "tensor 2D × data": layout(8, tensor=4, mode="2d"),
    "tensor 2D × ZeRO 1": layout(8, tensor=4, mode="2d", zero=1),
}
PRECISIONS = {
    "fp32": {},
    "bf16": {"model.dtype": "bf16"},
    "mixed dtypes": {"model.dtype": "bf16", "model.decoder_dtype": "fp16", "model.layernorm_dtype": "fp32"},
    "`int8`": {"quantization": dict(decoder="int8", head="int8")},
}
QUICK = {("data parallel", "fp32"), ("ZeRO 2", "mixed dtypes")}


def documented():
    """(layout, precision, whether it runs), from the table in the docs."""
    text = (Path(__file__).parents[3] / "docs" / "parallel.md").read_text()
    header, _, *rows = re.search(r"^\| layout \| fp32.*?\n\n", text, re.M | re.S)[0].strip().splitlines()
    precisions = [cell.strip() for cell in header.split("|")[2:-1]]
    for row in rows:
        name, *cells = (cell.strip() for cell in row.split("|")[1:-1])
        yield from (
            (name, precision, cell != "refused") for precision, cell in zip(precisions, cells, strict=True)
        )


def cases():
    for name, precision, runs in documented():
        ranks = LAYOUTS[name][0]
        in_ci = (ranks == 2 and precision != "bf16") or (ranks == 4 and precision == "fp32")
        marks = [] if (name, precision) in QUICK else [pytest.mark.slow if in_ci else pytest.mark.full]
        if runs:
            yield pytest.param(name, precision, marks=marks)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    runs = {}

    def reference(settings):
        if repr(settings) not in runs:
            runs[repr(settings)] = train(tmp_path_factory.mktemp("alone"), {**BASE, **settings})
        return runs[repr(settings)]

    return reference


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        *((name, "fp32") for name in LAYOUTS),
        *((name, "mixed dtypes") for name in ("ZeRO 2", "ZeRO 3", "pipeline")),
        *((name, "`int8`") for name in ("data parallel", "tensor 1D")),
    ],
)
def test_a_layout_on_nccl_matches_one_gpu(tmp_path, alone, name, precision):
    ranks, settings = LAYOUTS[name]
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    run = train(tmp_path, {**settings, **PRECISIONS[precision]}, ranks)
    assert [device["type"] for device in run.config["devices"]] == ["cuda"] * ranks
    for metric in ("loss", "val_loss"):
        expected = alone(PRECISIONS[precision]).column(metric)
        assert run.column(metric) == pytest.approx(expected, abs=1e-4 if precision == "fp32" else 0.01)


def test_the_docs_list_every_layout():
    assert {(name, precision) for name, precision, _ in documented()} == {
        (name, precision) for name in LAYOUTS for precision in PRECISIONS
    }


@pytest.mark.parametrize(("name", "precision"), list(cases()))
def test_a_layout_does_not_change_the_result(tmp_path, alone, name, precision):
    ranks, settings = LAYOUTS[name]
    run, reference = (
        train(tmp_path, {**settings, **PRECISIONS[precision]}, ranks),
        alone(PRECISIONS[precision]),
    )
    assert run.config["global_batch"] == GLOBAL_BATCH
    assert min(reference.column("grad_norm")[:3]) > BASE["clip_grad_norm"]
    tolerance = 1e-4 if precision == "fp32" else 0.01
    for metric in ("loss", "val_loss"):
        assert run.column(metric) == pytest.approx(reference.column(metric), abs=tolerance), metric
    # A layout that cuts a 16-bit weight otherwise also draws other noise to round it with.
    closeness = dict(abs=tolerance) if precision == "fp32" else dict(rel=2**-8)
    for metric in ("embed_layer_norm", "head_layer_norm", "decoder_layer_norm_mean"):
        assert run.column(metric) == pytest.approx(reference.column(metric), **closeness), metric
    assert run.column("grad_norm")[0] == pytest.approx(reference.column("grad_norm")[0], rel=tolerance)
    for row in run.rows:
        assert row["samples_per_sec"] * row["step_time_s"] == pytest.approx(GLOBAL_BATCH)

    # The precision is in effect: in the weights that the ranks saved, and in what their matmuls measured.
    weights = run.weights
    assert {key: (value.dtype, value.shape) for key, value in weights.items()} == {
        key: (value.dtype, value.shape) for key, value in reference.weights.items()
    }
    if precision == "mixed dtypes":
        assert {value.dtype for value in weights.values()} == {torch.float32, torch.bfloat16, torch.float16}
        gains = weights["norm.weight"]
        assert not gains.equal(gains.bfloat16().float()) and not gains.equal(gains.half().float())
    if precision == "`int8`":
        assert run.column("loss") != pytest.approx(alone({}).column("loss"), abs=1e-5)
        for component in ("decoder", "head"):
            for role in ("weights", "activations", "gradients"):
                assert 25 < run.rows[-1][f"diagnostics/{component}/{role}_snr_db"] < 60


@pytest.mark.parametrize(("name", "precision"), [case[:2] for case in documented() if not case[2]])
def test_what_the_docs_call_refused_is_refused_before_launch(tmp_path, capsys, monkeypatch, name, precision):
    ranks, settings = LAYOUTS[name]
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    monkeypatch.setenv("RANK", "0")
    train(tmp_path / "run", {**settings, **PRECISIONS[precision]}, code=2)
    assert 'Use tensor mode "1d"' in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.full
@pytest.mark.parametrize("name", ["tensor 2D", "tensor 2.5D", "tensor 3D"])
def test_titans_layers_that_also_cut_the_vocabulary(tmp_path, alone, name):
    ranks, settings = LAYOUTS[name]
    large = {"model.vocab_size": 4096}
    run = train(tmp_path, {**settings, **large}, ranks)
    for metric in ("loss", "val_loss", "grad_norm"):
        assert run.column(metric) == pytest.approx(alone(large).column(metric), abs=1e-4, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("vocabulary", [256, 4096])
@pytest.mark.parametrize("name", ["data parallel", "ZeRO 2", "tensor 1D"])
def test_titans_own_model_from_the_same_weights(tmp_path, alone, name, vocabulary):
    ranks, settings = LAYOUTS[name]
    size = {"model.vocab_size": vocabulary}
    same_start = {**size, "INIT_FROM": str(alone(size).path)}
    run = train(tmp_path, {**settings, **same_start, "model.type": "GPT"}, ranks)
    assert run.column("loss") == pytest.approx(alone(same_start).column("loss"), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ZeRO 1", "ZeRO 3", "tensor 1D", "pipeline"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(tmp_path, name):
    ranks, settings = LAYOUTS[name]
    config = with_hook(
        tmp_path,
        """
optimizer = trainer.engine.optimizer
values = [shard.values.clone() for shard in optimizer.partition.shards]
if step == 4:
    assert optimizer.skipped and all(map(torch.equal, values, self.values))
    self.fault.remove()
if step == 3:
    self.values = values
    def overflow(module, inputs, output):
        output.register_hook(lambda grad: grad * float("inf") if rank else grad)
    self.fault = trainer.engine.module.blocks[1].mlp.register_forward_hook(overflow)
""",
        "before_train_iter",
    )
    fp16 = {"model.dtype": "fp16", "fp16": dict(initial_scale=256)}
    run = train(tmp_path / "run", {**settings, **fp16}, ranks, config)
    assert run.column("skipped_steps") == [0, 0] + [1] * 8
    assert run.column("loss_scale") == [256] * 3 + [128] * 7


@pytest.mark.slow
@pytest.mark.parametrize("name", ["data parallel", "tensor 1D × pipeline"])
def test_copies_of_a_weight_stay_equal_under_dropout_and_stochastic_rounding(tmp_path, name):
    ranks, settings = LAYOUTS[name]
    config = with_hook(
        tmp_path,
        """
from llm_quant.colossal.world import gather
held = gather({(s.name, s.region): s.values.detach() for s in trainer.engine.optimizer.partition.shards})
copies = [(key, value) for own in held[1:] for key, value in own.items() if key in held[0]]
assert any(name == "embed.word_embeddings.weight" for (name, _), _ in copies)
assert all(value.equal(held[0][key]) for key, value in copies)
""",
    )
    run = train(tmp_path / "run", {**settings, **DROPOUT, "model.dtype": "bf16"}, ranks, config)
    assert run.summary["loss"] < run.rows[0]["loss"] - 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "bytes_per_parameter"), [(0, 16), (1, 8 + 8 / 2), (2, 4 + 12 / 2), (3, 16 / 2)]
)
def test_state_per_rank_falls_as_each_stage_promises(tmp_path, stage, bytes_per_parameter):
    run = train(tmp_path, {**layout(2, zero=stage)[1], "MAX_STEPS": 1}, 2)
    assert run.summary["state_bytes"] / run.summary["params"] == pytest.approx(bytes_per_parameter, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "settings"),
    # Without a pipeline, DDP allocates the gradients at once: 4 ranks then hold half the weights' size each.
    [LAYOUTS["ZeRO 3"], LAYOUTS["pipeline"], layout(4, tensor=4)],
    ids=["zero3", "pipeline", "tensor"],
)
def test_a_cut_model_is_built_without_ever_being_whole(tmp_path, ranks, settings):
    config = with_hook(
        tmp_path,
        """
from logging_hooks.measure.memory import peak_resident_bytes
with open(f"{os.path.dirname(__file__)}/peak-{rank}", "w") as file:
    file.write(str(peak_resident_bytes()))
torch.distributed.barrier()
os._exit(0)
""",
        "after_hook_is_attached",
    )

    def peak(hidden_size):
        train(
            tmp_path / f"{hidden_size}",
            {**settings, "model.depth": 32, "model.hidden_size": hidden_size},
            ranks,
            config,
        )
        return max(int((tmp_path / f"peak-{rank}").read_text()) for rank in range(ranks))

    whole = 4 * 32 * 12 * 512**2
    assert 0.4 * whole < peak(512) - peak(32) < 0.7 * whole


@pytest.mark.slow
def test_a_pipeline_validates_on_shorter_windows_than_it_trains_on(tmp_path, alone):
    long = {"SEQ_LENGTH": 128, "model.max_position_embeddings": 128, "MAX_STEPS": 4, "EVAL_STEPS": 2}
    ranks, settings = LAYOUTS["pipeline"]
    run = train(tmp_path, {**settings, **long}, ranks)
    assert run.config["validation"]["length"] < 128
    for metric in ("loss", "val_loss"):
        assert run.column(metric) == pytest.approx(alone(long).column(metric), abs=1e-4)
