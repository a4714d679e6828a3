"""A folder is written one tensor at a time, in the model's dtype, and appears only once it is whole."""

import dataclasses
import errno
import weakref
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from llm_quant.checkpoints.export import export
from llm_quant.cli.main import main
from llm_quant.errors import Diverged, InputError, RunError
from llm_quant.serving.folder import save_tensors
from tests.serving.compressed_tensors.tools import config_of, saved, with_recipes
from tests.serving.gguf.samples import AWKWARD, model, tokenizer_of
from tests.train import arguments, train


@pytest.fixture(scope="module")
def in_bf16(tmp_path_factory):
    torch.manual_seed(0)
    return saved(tmp_path_factory.mktemp("llama"), dtype=torch.bfloat16)


def dtypes_in(folder):
    return {value.dtype for value in load_file(folder / "model.safetensors").values()}


def test_the_library_reads_tensors_of_any_size_and_finds_each_aligned(tmp_path):
    tensors = {
        "odd": torch.arange(3, dtype=torch.uint8),
        'naïve "name"': torch.randn(3).bfloat16(),
        "scalar": torch.tensor(2.0),
        "empty": torch.empty(0, 4),
        "transposed": torch.arange(6).view(2, 3).T,
    }
    save_tensors(tmp_path / "file", tensors, tensors.items())
    found = load_file(tmp_path / "file")
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    assert all(value.data_ptr() % value.itemsize == 0 for value in found.values())


def test_no_tensor_is_held_once_the_next_is_written(tmp_path):
    made = []

    def tensors():
        for name in "abcd":
            assert sum(each() is not None for each in made) <= 1
            made.append(weakref.ref(value := torch.zeros(8)))
            yield name, value

    save_tensors(tmp_path / "file", "abcd", tensors())
    assert len(load_file(tmp_path / "file")) == 4


@pytest.mark.parametrize(
    ("name", "expected"), [(None, torch.bfloat16), ("nvfp4a16", torch.bfloat16), ("int4_qat", torch.float32)]
)
def test_a_plain_export_is_in_the_models_dtype_unless_that_loses(name, expected, in_bf16, tmp_path):
    export(with_recipes(in_bf16, name), tmp_path / "out")
    assert dtypes_in(tmp_path / "out") == {expected}
    assert f"torch.{config_of(tmp_path / 'out')['torch_dtype']}" == str(expected)


@pytest.mark.slow
@pytest.mark.parametrize(("norms", "expected"), [("bf16", torch.bfloat16), ("fp32", torch.float32)])
def test_a_run_is_exported_in_its_widest_dtype(norms, expected, tmp_path):
    run = train(tmp_path / "run", {"model.dtype": "bf16", "model.layernorm_dtype": norms})
    assert main(["export", str(run.path), str(tmp_path / "out")]) == 0
    assert dtypes_in(tmp_path / "out") == {expected}


def test_a_dtype_that_rounds_quantized_weights_again_says_so(in_bf16, tmp_path, caplog):
    export(with_recipes(in_bf16, "int4_qat"), tmp_path / "out", dtype=torch.float16)
    assert dtypes_in(tmp_path / "out") == {torch.float16}
    assert "14 layers are stored wide, and fp16 rounds them again" in caplog.text


@pytest.mark.parametrize(
    ("name", "format"), [("out", None), ("out", "compressed-tensors"), ("out.gguf", "gguf")]
)
@pytest.mark.parametrize(
    ("trouble", "seen"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), RunError), (None, Diverged)],
)
def test_an_export_that_fails_halfway_leaves_nothing(name, format, trouble, seen, in_bf16, tmp_path):
    source = with_recipes(in_bf16, "int8_qat")

    def read(key):
        if "layers.1.mlp" not in key:
            return source.read(key)
        assert any(tmp_path.iterdir())
        if trouble is not None:
            raise trouble
        return source.read(key) * torch.nan

    with pytest.raises(seen):
        export(dataclasses.replace(source, read=read), tmp_path / name, format=format, dtype=torch.float32)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["new", "--format=gguf"], "End the name in .gguf"),
        (["new.gguf"], "Give --format gguf"),
        (["kept.gguf", "--format=gguf"], "exists"),
        ([".", "--format=compressed-tensors"], "is not an empty folder"),
        (["kept.gguf/new", "--format=compressed-tensors"], "cannot be written"),
        (["n" * 300], "cannot be written"),
        (["new", "--dtype=int4"], "use fp32, bf16 or fp16"),
        (["new", "--packed", "--dtype=bf16"], "Leave out --dtype"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_lost(
    words, message, in_bf16, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (kept := tmp_path / "kept.gguf").write_text("kept")
    assert main(["export", str(in_bf16), *words]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [kept] and kept.read_text() == "kept"


def test_a_file_that_appears_during_an_export_is_kept(in_bf16, tmp_path):
    source, path = with_recipes(in_bf16, None), tmp_path / "model.gguf"

    def read(key):
        path.write_text("kept")
        return source.read(key)

    with pytest.raises(InputError, match="exists"):
        export(dataclasses.replace(source, read=read), path, format="gguf")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "kept"


def test_an_export_into_the_working_folder_gives_its_size(in_bf16, tmp_path, monkeypatch):
    (folder := tmp_path / "out").mkdir()
    monkeypatch.chdir(folder)
    assert export(with_recipes(in_bf16, None), Path()) == (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize(("name", "is_said"), [("w8a8", True), ("w4a16", False)])
def test_a_plain_export_says_that_it_leaves_activations_wide(name, is_said, in_bf16, tmp_path, caplog):
    export(with_recipes(in_bf16, name), tmp_path / "out")
    assert ("rounds activations too" in caplog.text) == is_said


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bytes", "qwen"])
def test_a_qwen2_says_how_to_load_a_tokenizer_that_is_not_qwens(kind, tmp_path, caplog):
    export(model("their qwen2", tokenizer=(tokenizer := tokenizer_of(kind))), tmp_path)
    assert ("PreTrainedTokenizerFast" in caplog.text) == (kind == "bytes")
    loader = hf.PreTrainedTokenizerFast if kind == "bytes" else hf.AutoTokenizer
    assert loader.from_pretrained(tmp_path)(AWKWARD).input_ids == tokenizer.encode(AWKWARD)


@pytest.mark.slow
def test_a_tied_model_is_told_why_an_untied_export_does_not_fit(in_bf16, tmp_path, capsys):
    export(with_recipes(in_bf16, {"head": "w4a16"}), tmp_path / "out", format="compressed-tensors")
    tied = dict(type="TransformersLM", config=config_of(in_bf16))
    assert main(arguments(tmp_path / "run", {"INIT_FROM": tmp_path / "out", "model": tied})) == 2
    assert "a head that is not tied" in capsys.readouterr().err
