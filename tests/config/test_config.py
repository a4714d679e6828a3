import pytest
import torch

from llm_quant.config import load_config
from llm_quant.errors import InputError
from llm_quant.precision import Adam
from llm_quant.run_setup.check.run import check_run
from llm_quant.runs.schedule import Schedule

BASE = """BATCH_SIZE = 4
SEQ_LENGTH = 64
WIDTH = 32
model = dict(type="QuantGPT", hidden_size=WIDTH, max_position_embeddings=SEQ_LENGTH)
"""


@pytest.fixture
def load(tmp_path):
    def load(more="", *overrides, base=BASE):
        (tmp_path / "config.py").write_text(base + more)
        return load_config(tmp_path / "config.py", overrides)

    return load


def test_derived_values_follow_an_override(load):
    config = load("", "SEQ_LENGTH=512", "WIDTH=64", "model.depth=4", "MAX_STEPS=7")
    assert config.model == dict(type="QuantGPT", hidden_size=64, max_position_embeddings=512, depth=4)
    assert (config.seq_length, config.max_steps) == (512, 7)


def test_either_name_of_the_length_can_be_set(load):
    config = load("", "SEQ_LENGTH=8", base=BASE.replace("SEQ_LENGTH", "SEQ_LEN"))
    assert config.seq_length == config.model["max_position_embeddings"] == 8


@pytest.mark.parametrize("line", ["from .base import *", "from base import *"])
def test_one_config_builds_on_another(load, tmp_path, line):
    (tmp_path / "base.py").write_text(BASE)
    config = load("\nmodel = dict(model, depth=2)", "SEQ_LENGTH=16", base=line)
    assert (config.model["max_position_embeddings"], config.model["depth"]) == (16, 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_byte_order_marks_and_crlf(tmp_path, encoding):
    (tmp_path / "c.py").write_bytes(f"{BASE}DATA = 'é.txt'\n".replace("\n", "\r\n").encode(encoding))
    assert load_config(tmp_path / "c.py").data == "é.txt"


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 5), ("utf-16-le", 1), ("utf-32", 1)])
def test_an_unclear_encoding_is_named_with_its_fix(tmp_path, encoding, line):
    (tmp_path / "c.py").write_bytes(f"{BASE}DATA = 'é.txt'\n".encode(encoding))
    with pytest.raises(InputError, match=rf"c\.py, line {line}: .* Save the file as UTF-8"):
        load_config(tmp_path / "c.py")


@pytest.mark.parametrize("name", ["ds_config.json", "125M.yml"])
def test_another_tools_config_is_told_apart(tmp_path, name):
    (tmp_path / name).write_text('{"BATCH_SIZE": 4}')
    with pytest.raises(InputError, match="a config is a Python file"):
        load_config(tmp_path / name)


def test_annotations_are_allowed(load):
    config = load("SEED: int = 3\nMAX_STEPS: int\nMAX_STEPS = 5")
    assert (config.seed, config.max_steps) == (3, 5)


def test_data_comes_from_the_file_then_the_environment(load, monkeypatch):
    assert load().data is None
    monkeypatch.setenv("DATA", "from-environment")
    assert (load().data, load("DATA = 'own'").data) == ("from-environment", "own")


@pytest.mark.parametrize(
    ("kind", "decoupled"), [("torch.optim.Adam", False), ("torch.optim.AdamW", True), ("HybridAdam", True)]
)
def test_each_adam_keeps_its_kind_of_weight_decay(load, kind, decoupled):
    imports = "import torch\nfrom colossalai.nn.optimizer import HybridAdam\n"
    optimizer = load(f"{imports}optimizer = dict(type={kind}, lr=0.1, weight_decay=0.2)").optimizer
    assert optimizer.factory is Adam
    assert optimizer.arguments.items() >= dict(lr=0.1, weight_decay=0.2, decoupled=decoupled).items()


def test_other_optimizers_run_as_given(load):
    assert load("optimizer = dict(type='Adam', amsgrad=True)").optimizer.factory is torch.optim.Adam
    assert load("LEARNING_RATE = 0.5\nWEIGHT_DECAY = 0.1").optimizer.arguments["weight_decay"] == 0.1


def test_a_recipe_defined_in_the_file(load):
    own = "Recipe('mine', weights=Quantizer('e3m2', 16, 'mx'))"
    config = load(f"from llm_quant.precision import Quantizer, Recipe\nquantization = dict(decoder={own})")
    assert config.quantization["decoder"].weights.format.bits == 6


@pytest.mark.parametrize(
    ("more", "overrides", "message"),
    [
        ("MAX_STEP = 3", [], "MAX_STEP is not a setting. Did you mean MAX_STEPS?"),
        ("paralel = dict(pipeline=2)", [], "Did you mean parallel?"),
        ("parallel = dict(pipline=2)", [], "parallel.pipline is not a setting. Did you mean pipeline?"),
        ("optimizer = dict(lr=1e-3, weight_decy=0)", [], "Did you mean weight_decay?"),
        ("x = (", [], "config.py, line 5"),
        ("MAX_STEPS: 100", [], "config.py, line 5: `MAX_STEPS: ...` sets nothing. Write `MAX_STEPS = ...`"),
        ("\nx = undefined", [], "config.py, line 6: NameError"),
        ("from .none import *", [], "line 5: ImportError: there is no"),
        ("BATCH_SIZE = 2.5", [], "BATCH_SIZE = 2.5: it must be a whole number"),
        ("DATA_RULES = 4", [], "DATA_RULES = 4: it must be at most 3"),
        *(
            (f"SPLIT = {split!r}", [], "it must be the shares of training, validation and test")
            for split in ((0, 1, 0), (1, -1, 1), "1,nan,0", (1,))
        ),
        ("zero = dict(stage=4)", [], "zero.stage = 4"),
        ("quantization = dict(decoder='int9')", [], "Did you mean int8?"),
        ("", ["MAX_STEPS"], "expected KEY=VALUE"),
        ("", ["BATCH_SISE=2"], "Did you mean BATCH_SIZE?"),
        ("VOCAB_SIZE = 5", ["VOCAB_SIZE=6"], "changes nothing: the run does not read it"),
        ("S = 5\ndef unused(): return S", ["S=6"], "changes nothing: the run does not read it"),
        ("MAX_STEPS = 5", ["NUM_EPOCHS=2"], "changes nothing: MAX_STEPS wins"),
        ("optimizer = dict(lr=0.1)", ["LEARNING_RATE=0.2"], "optimizer.lr has a value of its own"),
    ],
)
def test_mistakes_are_named(load, more, overrides, message):
    with pytest.raises(InputError) as refusal:
        load(more, *overrides)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "code",
    [
        "def loss(x, y): return S",
        "_T = S\ndef f(): return _T\nloss = lambda x, y: f()",
        "def make(a): return lambda x, y: a\nloss = make(S)",
        "class A:\n def __call__(self, x, y): return S\nloss = A()",
    ],
)
def test_a_constant_that_only_the_loss_reads_can_be_set(load, code):
    config = load(f"S = 0.1\n{code}", "S=0.2")
    assert config.loss(0, 0) == 0.2 and not config.notices


def test_what_is_not_used_is_said(load):
    assert load("NOTE = 1\nTOTAL_BATCH_SIZE = 8").notices == ("Recorded, but not read: NOTE.",)


def test_a_misspelt_key_that_the_file_reads_gets_a_warning(load):
    (notice,) = load("WARMUP_STEP = 2\nMAX_STEPS = 5 * WARMUP_STEP").notices
    assert "Did you mean WARMUP_STEPS?" in notice


@pytest.mark.parametrize(
    "spelling", ["torch.bfloat16", '"bf16"', '"BFloat16"', '"torch.bfloat16"', '" BF16"']
)
def test_spellings_of_a_dtype(load, spelling):
    more = f"import torch\nTOKENIZER = 'bytes'\nmodel = dict(model, num_heads=4, decoder_dtype={spelling})"
    spec = check_run(load(more, f"model.head_dtype={spelling}"), 1).spec
    assert spec.decoder_dtype == spec.head_dtype == torch.bfloat16


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("more", "overrides", "start"),
    [
        ("SEED = -1", [], "own.py, line 2: SEED = -1"),
        ("\nMAX_STEP = 3", [], "own.py, line 3: MAX_STEP is not"),
        ("x = (", [], "own.py, line 2: "),
        ("optimizer = dict(\n lr=1,\n betas=3,\n)", [], "own.py, line 4: optimizer.betas"),
        ("quantization = {\n'head': 'int9'}", [], "own.py, line 3: quantization['head']"),
        ("model = dict(\n model,\n num_heads=4,\n dtype='int8')", [], "own.py, line 5: model.dtype"),
        ("model = dict(model, num_heads=4)", ["WIDTH=-1"], "base.py, line 4: model.hidden_size"),
        ("SEED = 1", ["SEED=-1"], "own.py: SEED = -1"),
    ],
)
def test_an_error_gives_the_file_and_line(tmp_path, encoding, more, overrides, start):
    for name, text in (("base.py", BASE), ("own.py", f"from .base import *\n{more}")):
        (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    with pytest.raises(InputError) as refusal:
        check_run(load_config(tmp_path / "own.py", overrides), 1)
    assert str(refusal.value).startswith(f"{tmp_path}/{start}")


@pytest.mark.parametrize(
    ("ratio", "steps", "warmup"), [(0.03, 1000, 30), (0.03, 10, 1), (0.07, 100, 7), (0, 9, 0)]
)
def test_a_warm_up_ratio_rounds_up(load, ratio, steps, warmup):
    config = load(f"WARMUP_RATIO = {ratio}\nWARMUP_EPOCHS = 1\nNUM_EPOCHS = 1")
    assert Schedule.of(config, steps).warmup_steps == warmup


def test_warm_up_steps_win_over_a_ratio_and_say_so(load):
    config = load("WARMUP_RATIO = 0.5", "WARMUP_STEPS=3")
    assert Schedule.of(config, 100).warmup_steps == 3
    assert config.notices[0].startswith("WARMUP_RATIO is not used: WARMUP_STEPS wins")


def test_a_base_in_another_folder_imports_the_package_beside_it(tmp_path, load):
    (tmp_path / "bases/beside_a_base").mkdir(parents=True)
    (tmp_path / "bases/beside_a_base/__init__.py").write_text("SEED = 7")
    (tmp_path / "bases/base.py").write_text("from beside_a_base import SEED")
    assert load("from .bases.base import *").seed == 7
