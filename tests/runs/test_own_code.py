"""An edit to the user's own code makes another experiment, and nothing else does."""

import itertools
import json
import re
import sys
import textwrap

import pytest

from llm_quant.config import load_config
from llm_quant.experiments.compare import compare
from llm_quant.run_setup.check.own_code.digest import code_digest
from llm_quant.runs.identity import assume_code
from tests.checkpoints.test_resume import contents
from tests.experiments.sweeps import SECRET, config_of, files_with, sweep
from tests.train import train, write_config

IMPORTS = """
import dataclasses, functools, os, time, torch, torch.nn.functional as F
from pathlib import Path
from colossalai.legacy.core import global_context as gpc
from colossalai.legacy.trainer.hooks import BaseHook
"""
HELPER = "WEIGHT = <1|2>\nUNREAD = 0\ndef helper(x): return x * WEIGHT"
ON_DEVICE = "DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'\nloss = lambda x, y: W\n"
SAVED = "FILE = Path(__file__).with_name('w.pt')\ntorch.save(torch.tensor(<1|2>), FILE)\n"
KEEPER = """
class A:
    def __init__(self, a, b=0): self.both = [a, b]
    def __call__(self, x, y): pass
"""

# In each, <a|b> stands for a before the edit and for b after it. A pair is a config and a module beside it.
EDITS = {
    "the body": "def loss(x, y): return x <+|-> y",
    "a constant": "A = <0.1|0.2>\ndef loss(x, y): return x * A",
    "a private constant": "_A = <'sum'|'mean'>\ndef loss(x, y): return F.nll_loss(x, y, reduction=_A)",
    "a token's id": "COMMA_TOKEN = <11|13>\ndef loss(x, y): return x[y == COMMA_TOKEN]",
    "one in a comprehension": "A = <1|2>\ndef loss(x, y): return sum(A * each for each in x)",
    "one from the environment": "os.environ['A'] = '<1|2>'\nA = os.environ.pop('A')\nloss = lambda x, y: A",
    "a helper's constant": (
        "A = <1|2>\ndef f(n): return A * g(n)\ndef g(n): return f(n)\nloss = lambda x, y: g(x)"
    ),
    "a default": "A = <1|2>\ndef loss(x, y, a=A): return a",
    "a closure": "def make(a): return lambda x, y: x * a\nloss = make(<1|2>)",
    "a partial": "loss = functools.partial(F.cross_entropy, label_smoothing=<0.1|0.2>)",
    "a library's function": "f = F.<gelu|silu>\ndef loss(x, y): return f(x)",
    "a library's instance": "loss = torch.nn.CrossEntropyLoss(label_smoothing=<0.1|0.2>)",
    "its buffer": "loss = torch.nn.CrossEntropyLoss(torch.full((3,), <1.0|2.0>))",
    "a distribution": "NOISE = torch.distributions.Normal(0, <1|2>)\nloss = lambda x, y: NOISE.sample()",
    "a tensor": "W = torch.tensor(<1|2>).bfloat16()\ndef loss(x, y): return x * W",
    "a dict's entry": "A = dict(a=<1|2>, seed=3)\ndef loss(x, y): return A.get('a')",
    "gpc.config": "A = <1|2>\ndef loss(x, y): return gpc.config.A",
    "a decorated function": (
        "@torch.no_grad()\n@functools.cache\ndef f(): return <1|2>\nloss = lambda x, y: f()"
    ),
    "a base class": (
        "class A:\n def __call__(self, x, y): return <x|y>\nclass B(A): pass\nloss = dict(type=B)"
    ),
    "a class's constant": "class A:\n _a = <1|2>\n def __call__(self, x, y): return self._a\nloss = A()",
    "an attribute": (
        "class A:\n def __init__(self, a): self.__a = a\n def f(self, x, y): pass\nloss = A(<1|2>).f"
    ),
    "a dataclass": (
        "@dataclasses.dataclass(slots=True)\nclass A:\n a: int\nB = A(<1|2>)\nloss = lambda x, y: B.a"
    ),
    "an autograd function": """
        class A(torch.autograd.Function):
            @staticmethod
            def backward(ctx, grad): return <grad|-grad>
        loss = A.apply""",
    "one of two lambdas": "_a, loss = (lambda x, y: 3), (lambda x, y: <1|2>)",
    "code without a file": "exec('def loss(x, y): return x <+|-> y')",
    "what the seed is multiplied by": "SEED = 1\nA = SEED * <1|2>\ndef loss(x, y): return A",
    "an element on the device": ON_DEVICE + "W = torch.ones(4, device=DEVICE)\nW[2] = <0.1|50>",
    "a file on the device": ON_DEVICE + SAVED + "W = torch.load(FILE, weights_only=True).to(DEVICE)",
    "a helper's file on the device": ON_DEVICE
    + SAVED
    + "def f(): return torch.load(FILE, weights_only=True)\nW = f().to(DEVICE)",
    "a file beside the seed": KEEPER
    + SAVED
    + "SEED = 1\nloss = A(torch.load(FILE, weights_only=True), SEED)",
    "a change in a loop": ON_DEVICE + "W = [torch.randn(4)]\nfor each in W: each *= <1|2>",
    "a later product": ON_DEVICE + "W = len(DEVICE)\nW *= <1|2>",
    "a condition": ON_DEVICE + "W = len(DEVICE)\nif <True|False>: W = 3",
    "a draw that is changed in place": ON_DEVICE + "W = torch.randn(4)\nW.mul_(<1|2>)",
    "an argument beside the seed": KEEPER + "SEED, B = 1, <1|2>\nloss = A(f'{SEED}', B)",
    "an attribute that is set later": KEEPER + "loss = A(time.time())\nloss.b = <1|2>",
    "a function in such an object's place": KEEPER + "loss = A(time.time())\ndef loss(x, y): return <1|2>",
    "a file beside it": ("from .helpers import helper\ndef loss(x, y): return helper(x)", HELPER),
    "a module": ("import package.helpers\ndef loss(x, y): return package.helpers.helper(x)", HELPER),
    "a late import": ("def loss(x, y):\n from package.helpers import helper\n return helper(x)", HELPER),
}
NO_EDITS = {
    "comments": "def loss(x, y):\n <|# why\n 'What.'\n >return x",
    "formatting": "def loss(x, y):< |\n\n  >return <f\"{x:.1f}\"+\"a\"|(f'{x:.1f}'\n + 'a')>",
    "annotations": "def loss(x<|: torch.Tensor>, y):\n a<|: int> = 1\n return a",
    "a constant that is not read": "x = <1|2>\ndef loss(x, y): return x",
    "an entry that is not read": "A = dict(a=1, b=<1|2>)\ndef loss(x, y): return A['a']",
    "another lambda on its line": "_a, loss = (lambda x, y: <1|2>), (lambda x, y: 3)",
    "the rest of a module": ("import helpers\nloss = lambda x, y: helpers.A", "A = 1\nB = <1|2>"),
    "the file's place": (
        "HERE = Path(__file__).parent\nW = HERE / 'w.pt'\nloss = lambda x, y: (HERE, W, __file__)"
    ),
    "the seed": "SEED = <1|2>\nA = f'out-{SEED}'\nB = A + '.txt'\ndef loss(x, y): return SEED, B",
    "the clock": """
        START = time.time()
        class A:
            def __init__(self): self.began = time.perf_counter()
            def __call__(self, x, y): return START
        loss = A()""",
    "the seed as an argument": KEEPER + "SEED = <1|2>\nloss = A(f'dump-{SEED}.txt', SEED)",
    "the folder as an argument": KEEPER
    + "LOG_PATH = f'{time.time()}'\nloss = dict(type=A, a=LOG_PATH + '.txt')",
    "an object that a function calls": KEEPER + "B = A(time.time())\ndef loss(x, y): return B(x, y)",
    "the seed in a closure": "SEED = <1|2>\ndef make(a): return lambda x, y: a\nloss = make(SEED)",
    "another use of a draw": ON_DEVICE + "W = torch.randn(4)\n_OTHER = W * <1|2>\nprint(W, <1|2>)",
    "a secret": f"API_KEY = '{SECRET}<1|2>'\nAUTH = ('me', 'p<1|2>')\ndef loss(x, y): return API_KEY, AUTH",
    "a secret in the code": "def loss(x, y): return dict(password='<abc|xyz>', url='https://a:<b|c>@host/')",
}


def version(text, which):
    return re.sub(r"<([^<|]*)\|([^>]*)>", rf"\{which + 1}", textwrap.dedent(text))


@pytest.fixture
def digest_of(tmp_path, monkeypatch):
    folders = (tmp_path / str(number) for number in itertools.count())

    def digest_of(case, which):
        text, helpers = (case, "") if isinstance(case, str) else case
        folder = next(folders)
        (folder / "package").mkdir(parents=True)
        for name in ("helpers.py", "package/helpers.py", "package/__init__.py"):
            (folder / name).write_text(version(helpers, which))
        with monkeypatch.context() as patch:
            patch.setattr(sys, "path", [*sys.path])
            config = load_config(write_config(folder, IMPORTS + version(text, which)))
            digest = code_digest(config.loss, config, "loss")
        for name in ("package", "package.helpers"):
            sys.modules.pop(name, None)
        return digest

    return digest_of


@pytest.mark.parametrize("case", EDITS.values(), ids=EDITS)
def test_an_edit_changes_the_digest(digest_of, case):
    assert digest_of(case, 0) == digest_of(case, 0) != digest_of(case, 1)


@pytest.mark.parametrize("case", NO_EDITS.values(), ids=NO_EDITS)
def test_what_is_no_edit_does_not(digest_of, case):
    assert digest_of(case, 0) == digest_of(case, 1)


def test_an_override_counts_for_a_variable_that_its_statements_stand_for(tmp_path):
    file = write_config(tmp_path, IMPORTS + "A = time.time()\ndef loss(x, y): return A")
    first, second = (load_config(file, [f"A={value}"]) for value in (1, 2))
    assert code_digest(first.loss, first) != code_digest(second.loss, second)


def test_what_cannot_be_inspected_is_named_and_stops_no_run(digest_of, caplog):
    text = "LAZY = torch.nn.UninitializedParameter()\ndef loss(x, y): return x * LAZY * <1|2>"
    assert digest_of(text, 0) != digest_of(text, 1) and "LAZY cannot be inspected" in caplog.text


PINNED = """
@dataclasses.dataclass
class Weights:
    z: float = 1e-4

class Loss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.weights = torch.nn.CrossEntropyLoss(label_smoothing=0.1), Weights()

    def forward(self, x, y, *, names=frozenset("ab")):
        print(f"{x.mean():{4}.2f} {[name for name in names]!r}")
        return self.inner(F.gelu(x), y) + self.weights.z * torch.logsumexp(x, -1)

loss = Loss()
"""


def test_the_digest_is_the_same_under_every_python_and_torch(digest_of):
    """Stored runs hold digests, so a change to this one needs a new format of the run folder."""
    assert digest_of(PINNED, 0) == "04289e15b40e638c"


LOSS = """
SMOOTHING = <0.1|0.2>
def loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=SMOOTHING)
"""
HOOK = """
class Decay(BaseHook):
    def before_train_iter(self, trainer):
        trainer.engine.module.norm.weight.data *= <0.99|0.9>
        if str(trainer.cur_step) == os.environ.get("STOP_AT"):
            trainer.ask_to_stop()
hooks = [Decay(priority=5)]
"""
PARTS = {
    "the code of loss": LOSS,
    "the code of model.activation": "A = <1|2>\nmodel['activation'] = lambda x: A * x.relu()",
    "the code of optimizer": (
        "def own(params, lr): return torch.optim.SGD(params, lr * <1|2>)\noptimizer['type'] = own"
    ),
    # The stored fingerprint of its scales misses this edit.
    "the code of quantization": """
        from llm_quant.precision import Quantizer, Recipe
        def rule(blocks, number_format): return blocks.amax().clamp(min=<1e-12|1e-11>) / 7
        quantization = Recipe("own", weights=Quantizer("int4", block=32, scaling=rule))""",
    "hooks": HOOK,
    "LR_DECAY": "A = <1|2>\nLR_DECAY = lambda done: (1 - done) ** A",
    "model.mlp_ratio": """
        from llm_quant.models import QuantGPT
        def own(**arguments): return QuantGPT(**arguments, mlp_ratio=<1|2>)
        model['type'] = own""",
}


def config_with(folder, text, which):
    folder.mkdir(exist_ok=True)
    return write_config(folder, IMPORTS + version(text, which))


@pytest.mark.parametrize("said", PARTS)
def test_an_edit_gives_no_old_result_and_merges_with_no_old_run(tmp_path, capsys, said):
    def run(name, seed, which, code=0):
        config = config_with(tmp_path / f"place{which}{seed}", PARTS[said], which)
        return train(tmp_path / "runs" / name, {"MAX_STEPS": 2, "SEED": seed}, config=config, code=code)

    before = contents(run("a", 1, 0))
    assert contents(run("a", 1, 1, code=2)) == before and said in capsys.readouterr().err
    run("b", 2, 0)
    run("c", 3, 1)
    assert sorted([*each.variant.losses] for each in compare(tmp_path / "runs").results) == [[1, 2], [3]]


def test_an_unfinished_run_and_its_branch_refuse_an_edited_loss(tmp_path, capsys):
    run = train(tmp_path / "run", {"MAX_STEPS": 1}, config=config_with(tmp_path, LOSS, 0))
    edited = config_with(tmp_path, LOSS, 1)
    train(run.path, config=edited, code=2)
    train(tmp_path / "branch", {"BRANCH_FROM": run.path}, config=edited, code=2)
    assert capsys.readouterr().err.count("the code of loss") == 2


def test_a_run_whose_hook_was_mended_goes_on_as_a_variant_of_its_own(tmp_path, capsys, monkeypatch):
    for which in (0, 1):
        train(tmp_path / f"runs/{which}", {"SEED": which}, config=config_with(tmp_path, HOOK, which))
    monkeypatch.setenv("STOP_AT", "3")
    train(tmp_path / "runs/2", {"SEED": 2}, config=config_with(tmp_path, HOOK, 0), code=75)
    run = train(tmp_path / "runs/2", {"SEED": 2}, config=config_with(tmp_path, HOOK, 1))
    assert "The hooks change from here on" in capsys.readouterr().out
    assert [stage["last_step"] for stage in run.config["earlier_hooks"]] == [4]
    assert len(compare(tmp_path / "runs").results) == 3


def test_hooks_that_are_given_the_seed_and_the_folder_make_one_variant(tmp_path):
    (tmp_path / "paths.py").write_text("import time\n_START = time.time()\n")
    text = """
        from .paths import _START
        from logging_hooks import JsonlHook
        SEED, LOG_PATH = 0, f"log-{_START}"
        class Dump(BaseHook):
            def __init__(self, *paths): self.priority, self.paths = 5, paths
        hooks = [JsonlHook(Path(__file__).with_name("<a|b>.jsonl"))]
        hooks.append(Dump(f"dump-{SEED}.txt", LOG_PATH + ".txt", _START))"""
    for seed in (0, 1, 1):
        config = config_with(tmp_path, text, seed)
        train(tmp_path / f"runs/seed{seed}", {"MAX_STEPS": 1, "SEED": seed}, config=config)
    (result,) = compare(tmp_path / "runs").results
    assert result.variant.losses.keys() == {0, 1}


def test_a_sweep_tells_values_of_a_constant_apart_and_refuses_an_edit(tmp_path, capsys):
    configs = [config_with(tmp_path, LOSS, which).rename(tmp_path / f"v{which}.py") for which in (0, 1)]
    manifest = sweep(configs, tmp_path / "out", "--dry-run")
    train(tmp_path / "out/v0", config=config_of(manifest, "v0").path)
    sweep(configs, tmp_path / "out", "--dry-run")
    assert "1 of 2 runs to do" in capsys.readouterr().out
    configs[1].rename(configs[0])
    sweep(configs[0], tmp_path / "out", "--dry-run", code=2)
    assert "the code of loss" in capsys.readouterr().err
    metadata = json.loads((file := tmp_path / "out/v0/config.json").read_text())
    del metadata["identity"]["code"]  # which declares the edit harmless
    file.write_text(json.dumps(metadata))
    sweep(configs[0], tmp_path / "out", "--dry-run")


@pytest.mark.parametrize(
    "loss", ["def loss(x, y): return {}", KEEPER + "loss = A(time.time(), lambda: [{}])"]
)
def test_a_snapshot_has_the_digest_of_its_original(tmp_path, loss):
    text = "HERE = Path(__file__).parent\n" + loss.format(f"HERE, dict(token='{SECRET}', pin_secret=1234)")
    original = load_config(config_with(tmp_path, text, 0))
    snapshot = config_of(sweep(original.path, tmp_path / "out", "--dry-run"), "own")
    assert code_digest(snapshot.loss, snapshot, "loss") == code_digest(original.loss, original, "loss")
    assert not files_with(SECRET, tmp_path / "out")


def test_a_run_without_digests_is_taken_for_the_only_version_of_its_code():
    old, first, second = ({"loss": "own", **code} for code in ({}, {"code.loss": "1"}, {"code.loss": "2"}))
    assert assume_code([old, first, first, {"loss": None}]) == [{"code.loss": "1"}, {}, {}, {}]
    assert assume_code([old, first, second]) == [{}, {}, {}]
