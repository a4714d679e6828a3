"""Whole runs, with validation, diagnostics, checkpoints and a resume, on GPUs that compute nothing."""

import os
import re

import pytest

from llm_quant.precision.recipes.built_in import RECIPES
from tests.null_gpu.training import run_command, run_with_kernels_of
from tests.precision.tools import SERVING, for_any_model
from tests.train import DROPOUT, Folder, arguments, train

pytestmark = pytest.mark.slow

BF16 = {"model.dtype": "bf16"}
PRECISIONS = {
    "fp32": {},
    "bf16": BF16,
    "fp16": {"model.dtype": "fp16"},
    "mixed": {**BF16, "model.decoder_dtype": "fp16", "model.layernorm_dtype": "fp32"},
    "master": {**BF16, "WEIGHT_UPDATE": "master"},
    "8-bit Adam": {**BF16, "optimizer.type": "AdamW8bit", "model.hidden_size": 64},
    "packed": {
        **BF16,
        "optimizer.type": "AdamW4bit",
        "model.hidden_size": 64,
        "SAVED_ACTIVATIONS": "int4",
    },
    "SGD": {**BF16, "optimizer.type": "SGD"},
    **{
        name: {**BF16, "quantization": dict.fromkeys(("decoder", "head"), for_any_model(name))}
        for name in RECIPES
    },
}
LAYOUTS = {
    "alone": {},
    "accumulating": {"gradient_accumulation": 2, "model.checkpoint": True},
    "ddp": {},
    **{f"zero{stage}": {"zero": dict(stage=stage)} for stage in (1, 2, 3)},
    "tensor": {"parallel.tensor": 2},
    "pipeline": {"parallel.pipeline": 2},
}
SENT = {
    "ddp": ({}, ["gradients"]),
    **{f"zero{stage}": (LAYOUTS[f"zero{stage}"], ["gradients", "weights"]) for stage in (1, 2, 3)},
    "pipeline": (LAYOUTS["pipeline"], ["activations"]),
}
FORMATS = ("bf16", "fp8", "int4")
NATIVE = {"A100": {"int8"}, "H100": {"int8", "fp8", "fp8_delayed", "fp8_rowwise"}}
COMPILED_IN_CI = [
    ("A100", "alone", "int8"),
    ("A100", "alone", "fp8"),  # emulated, with codes of a dtype that Triton refuses there
    ("H100", "alone", "int8"),
    ("H100", "alone", "fp8"),
    ("H100", "alone", "packed"),
    ("H100", "tensor", "fp8_rowwise"),  # its padded products were once sent to NCCL with gaps in them
]
ON_EACH_TORCH = [(model, "alone", precision) for model in NATIVE for precision in ("int8", "fp8", "packed")]


def is_worth_compiling(model, layout, precision):
    """All would take hours. These compile each precision, and each layout with each GPU's kernels."""
    own_recipe = {"A100": "int8", "H100": "fp8_rowwise"}[model]
    is_wanted = bool(os.environ.get("LLM_QUANT_COMPILE_ALL"))
    is_alone = layout == "alone" and (model == "H100" or "fp8" in precision)
    return is_wanted or precision == own_recipe or is_alone


def case(model, layout, precision, compiled):
    """CI has every precision alone but for most servers' grids, and every layout in one 8-bit recipe."""
    if compiled:
        in_ci = (model, layout, precision) in COMPILED_IN_CI
    else:
        is_typical = precision not in SERVING or (model, precision) == ("H100", "iq4_nl")
        in_ci = (layout == "alone" and is_typical) or precision == {"A100": "int8", "H100": "fp8_rowwise"}[
            model
        ]
    marks = [] if in_ci else [pytest.mark.full]
    if in_ci and (model, layout, precision) in ON_EACH_TORCH:
        marks.append(pytest.mark.each_torch)
    name = f"{model}-{layout}-{precision}-{'compiled' if compiled else 'plain'}"
    return pytest.param(model, layout, precision, compiled, marks=marks, id=name)


@pytest.mark.parametrize(
    ("model", "layout", "precision", "compiled"),
    [
        case(model, layout, precision, compiled)
        for model in NATIVE
        for layout in LAYOUTS
        for precision in PRECISIONS
        for compiled in (False, True)
        if not compiled or is_worth_compiling(model, layout, precision)
    ],
)
def test_a_run_ends_and_resumes(model, layout, precision, compiled, null_gpus, tmp_path):
    gpus = null_gpus(model, 1 if layout in ("alone", "accumulating") else 2)
    dropout = {} if compiled and precision != "int8" else DROPOUT  # with which the self-check compiles twice
    settings = {**dropout, **PRECISIONS[precision], **LAYOUTS[layout], "COMPILE": None if compiled else False}
    for steps in (2, 3):
        argv = arguments(tmp_path / "run", {**settings, "clip_grad_norm": 1, "MAX_STEPS": steps})
        assert gpus.call(run_command, argv) == [0] * gpus.ranks, gpus.output
        assert not re.search(r"is not used|^Warning:|\wWarning:", gpus.output, re.MULTILINE), gpus.output
        assert "Self-check passed" in gpus.output or not compiled
    run = Folder(tmp_path / "run")
    assert run.column("step") == [1, 2, 3] and run.summary["status"] == "finished"
    assert ("host_bound" in run.summary) == (layout not in ("pipeline", "zero3"))
    assert run.config["compile"] == compiled and model in run.config["devices"][0]["name"]
    if (
        precision in RECIPES
        and RECIPES[precision].gradients
        and RECIPES[precision].weights.block_size is None
    ):
        (decoder,) = (part for part in run.config["precision"] if part["component"] == "decoder")
        assert decoder["native"] == (precision in NATIVE[model])


@pytest.mark.parametrize(
    ("layout", "compiled"), [("alone", False), pytest.param("zero3", True, marks=pytest.mark.full)]
)
def test_a_run_distils(layout, compiled, null_gpus, tmp_path):
    gpus = null_gpus("H100", 1 if layout == "alone" else 2)
    teacher = train(tmp_path / "teacher", {"MAX_STEPS": 1}).path
    settings = {
        **PRECISIONS["int8"],
        **LAYOUTS[layout],
        "COMPILE": compiled,
        "TEACHER": teacher,
        "MAX_STEPS": 2,
    }
    assert gpus.call(run_command, arguments(tmp_path / "run", settings)) == [0] * gpus.ranks, gpus.output
    assert not re.search(r"is not used|^Warning:|\wWarning:", gpus.output, re.MULTILINE), gpus.output
    assert {"val_kl", "val_top1_agreement"} <= Folder(tmp_path / "run").summary.keys()


@pytest.mark.parametrize(("kernel_ms", "is_bound"), [(0, True), (1000, False)])
def test_a_run_is_bound_by_the_host_only_if_its_kernels_are_fast(kernel_ms, is_bound, null_gpus, tmp_path):
    gpu, argv = null_gpus("T4"), arguments(tmp_path, {"MAX_STEPS": 2, "COMPILE": False})
    assert gpu.call(run_with_kernels_of, kernel_ms, argv) == [0]
    assert Folder(tmp_path).column("host_bound") == [is_bound] * 2
    assert Folder(tmp_path).summary["host_bound"] == ("The GPU waits for Python" in gpu.output) == is_bound


def test_a_t4_emulates_bf16_and_says_so(null_gpus, tmp_path):
    gpu = null_gpus("T4")
    assert gpu.call(run_command, arguments(tmp_path, {**BF16, "MAX_STEPS": 2, "COMPILE": False})) == [0]
    assert "Emulated" in gpu.output


@pytest.mark.each_torch
@pytest.mark.parametrize("name", ["int8", *(pytest.param(each, marks=pytest.mark.full) for each in FORMATS)])
@pytest.mark.parametrize("layout", SENT)
def test_each_exchange_passes_through_nccl(layout, name, null_gpus, tmp_path):
    gpus, (settings, kinds) = null_gpus("H100", 2), SENT[layout]
    settings = {**BF16, **settings, "COMPILE": False, "communication": dict.fromkeys(kinds, name)}
    for steps in (2, 3):
        argv = arguments(tmp_path / "run", {**settings, "MAX_STEPS": steps})
        assert gpus.call(run_command, argv) == [0] * gpus.ranks, gpus.output
    assert all(Folder(tmp_path / "run").column("sent_bytes"))
