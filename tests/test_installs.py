"""The product as pip installs it, from a wheel and from a git URL, used outside any checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from llm_quant.cli import status
from llm_quant.cli.main import main
from tests.compat.test_quiet import noise
from tests.train import Folder

ROOT = Path(__file__).parents[1]
PACKAGES = ("llm_quant", "logging_hooks")
SHARED = ("configs", "docs", "examples", "slurm")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
IS_CAPPED_TORCH = all(
    torch.__version__ in each.specifier
    for each in map(Requirement, metadata.requires("colossalai"))
    if each.name == "torch"
)


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def files_in(folder, parts):
    found = (path for part in parts for path in (folder / part).rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in found if "__pycache__" not in path.parts}


def commit_working_tree(repository):
    """A copy, so that a build sees the changes not yet committed, and leaves nothing in the checkout."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "--message=test"]):
        run(*git, *command, cwd=repository)


def environment_with_our_dependencies(prefix):
    """It borrows every package here but ours. They lie outside it, where pip uninstalls nothing."""
    venv.create(prefix, symlinks=True)
    borrowed = prefix.with_name("borrowed")
    borrowed.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(package in path.name for package in PACKAGES):
            (borrowed / path.name).symlink_to(path)
    (site_packages,) = prefix.glob("lib/*/site-packages")
    (site_packages / "borrowed.pth").write_text(str(borrowed))
    return site_packages


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git URL", marks=pytest.mark.full)])
def test_an_install_works_outside_the_checkout(tmp_path, require, source):
    require(shutil.which("git") and (ROOT / ".git").exists(), "a git clone")
    repository, prefix, work = tmp_path / "repository", tmp_path / "venv", tmp_path / "work"
    commit_working_tree(repository)
    site_packages = environment_with_our_dependencies(prefix)
    python, command = prefix / "bin/python", prefix / "bin/llm-quant"

    target = f"git+{repository.as_uri()}"
    expected = files_in(repository, PACKAGES), files_in(repository, SHARED)
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", f"--wheel-dir={tmp_path}", ".", cwd=repository)
        (target,) = tmp_path.glob("*.whl")
    run(python, "-m", "pip", "install", *([] if IS_CAPPED_TORCH else ["--no-deps"]), target, cwd=tmp_path)
    shutil.rmtree(repository)
    shutil.copytree(prefix / "share/llm-quant", work)
    assert (files_in(site_packages, PACKAGES), files_in(work, SHARED)) == expected

    script = "import json, llm_quant as a, logging_hooks as b; print(json.dumps([a.__file__, b.__file__]))"
    imported = json.loads(run(python, "-c", script, cwd=work).stdout)
    assert imported == [str(site_packages / package / "__init__.py") for package in PACKAGES]

    trained = run(command, "train", "--set=MAX_STEPS=2", "--set=EVAL_BATCHES=1", "--out=demo", cwd=work)
    assert Folder(work / "demo").summary["status"] == "finished"
    assert list(work.glob("demo/wandb/offline-run-*"))  # so the hooks ran

    sweep = ["configs/sweeps/precision.py", "--out=sweep", "--site=slurm/example_site.py"]
    planned = run(command, "sweep", *sweep, "--slurm", "--dry-run", cwd=work)
    (sbatch,) = work.glob("sweep/slurm/*.sbatch")
    assert str(python) in sbatch.read_text() and str(ROOT) not in sbatch.read_text()
    assert not noise(trained.stderr + planned.stderr)


def test_the_list_for_another_torch_has_every_dependency_that_leaves_torch_alone():
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], *project["optional-dependencies"]["dev"]]
    listed = re.findall(r"^(\S+)==", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    listed += re.findall(
        r"(\S+)==", re.search("CURRENT_TRANSFORMERS := .*", (ROOT / "Makefile").read_text())[0]
    )
    missing = {canonicalize_name(Requirement(each).name) for each in needed} - {
        *map(canonicalize_name, listed)
    }
    assert missing == {"colossalai", "titans", "torch", "torchao"}


@pytest.fixture
def pip_commands(tmp_path, require):
    """What `make install` would give to pip, in an environment that has this torch."""
    require(shutil.which("make"), "make")

    def pip_commands(version, *settings):
        venv.create(tmp_path, symlinks=True)
        if version:
            record = next(tmp_path.glob("lib/*/site-packages")) / f"torch-{version}.dist-info"
            record.mkdir()
            (record / "METADATA").write_text(f"Name: torch\nVersion: {version}\n")
        make = ["env", "MAKEFLAGS=", "make", "--dry-run", "install", f"VENV={tmp_path}", *settings]
        return re.findall(r" install --progress-bar off (.*)", run(*make, cwd=ROOT).stdout)

    return pip_commands


def test_make_installs_the_torch_that_colossalai_accepts(pip_commands):
    (command,) = pip_commands(None)
    assert "torch==2.5.1" in command


@pytest.mark.parametrize(("version", "settings"), [("2.11.0+cu130", []), ("2.5.1", ["TORCH=2.11.0"])])
def test_make_keeps_another_torch_and_takes_the_steps_in_the_manual(pip_commands, version, settings):
    section = (ROOT / "docs/install.md").read_text().partition("## A current PyTorch")[2]
    steps = re.findall(r"^pip install (.*?)(?: +#.*)?$", section.partition("\n## ")[0], re.MULTILINE)
    assert [each.replace(" -e ", " ") for each in pip_commands(version, *settings)] == steps


def test_a_package_left_from_another_torch_gets_one_message(monkeypatch, capsys):
    def import_as_transformers_does(arguments):
        try:
            exec("raise RuntimeError('operator nms does not exist')", {"__name__": "torchvision"})
        except RuntimeError as error:
            raise RuntimeError("Failed to import transformers.models") from error

    monkeypatch.setattr(status, "run", import_as_transformers_does)
    assert main(["status", "."]) == 1
    assert "`pip uninstall torchvision`" in capsys.readouterr().err


def test_lack_of_memory_gets_one_message_and_a_bug_its_traceback(monkeypatch, capsys):
    monkeypatch.setattr(status, "run", lambda arguments: torch.empty(2**60, dtype=torch.uint8))
    assert main(["status", "."]) == 1
    assert capsys.readouterr().err.startswith("llm-quant: status ran out of memory. ")
    monkeypatch.setattr(status, "run", lambda arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(["status", "."])
