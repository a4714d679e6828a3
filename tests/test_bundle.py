"""`make bundle`, installed beside only the packages that offline/image.txt names."""

import platform
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata

import pytest

from llm_quant.compat.transformers_5 import is_transformers_5
from offline.bundle import ALONE, image_has
from tests.test_installs import ENVIRONMENT, ROOT, commit_working_tree, run
from tests.train import Folder, arguments

PYTHON_VERSION = ".".join(platform.python_version_tuple()[:2])
MAKE = ("env", "MAKEFLAGS=", "make")
REFUSALS = """
import importlib.util, sys, torch
from llm_quant.cli.main import main

assert main([*sys.argv[1:], "--set=optimizer.type=AdamW8bit"]) == 0

from colossalai.nn.optimizer import GaLoreAdamW8bit

assert importlib.util.find_spec("bitsandbytes") is None
try:
    GaLoreAdamW8bit([torch.ones(1)])
except ValueError as error:
    print(error)
"""


def make_image(prefix):
    """An environment with links to those of this one's packages that an image has."""
    venv.create(prefix, symlinks=True)
    (site_packages,) = prefix.glob("lib/*/site-packages")
    for package in metadata.distributions(path=[sysconfig.get_path("purelib")]):
        if image_has(package.name):
            for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site_packages / name).exists():
                    (site_packages / name).symlink_to(package.locate_file(name))
    return site_packages


@pytest.mark.slow
@pytest.mark.each_torch
@pytest.mark.skipif(not is_transformers_5(), reason="for `make test-current-torch`")
def test_the_bundle_installs_on_an_image_trains_and_rehearses_the_report(tmp_path, require):
    require(shutil.which("make") and shutil.which("git") and (ROOT / ".git").exists(), "make and a git clone")
    commit_working_tree(clone := tmp_path / "clone")
    run(*MAKE, "bundle", f"PYTHON={sys.executable}", f"PYTHON_VERSION={PYTHON_VERSION}", cwd=clone)
    wheels = {wheel.name.partition("-")[0]: wheel for wheel in clone.glob("bundle/*")}
    assert sum(wheel.stat().st_size for wheel in wheels.values()) <= 50 * 2**20
    assert not run("git", "status", "--porcelain", cwd=clone).stdout

    image = make_image(tmp_path / "image")
    before = sorted(image.glob("[!_]*"))  # not __pycache__
    assert not {path.name.partition("-")[0] for path in image.glob("*.dist-info")} & wheels.keys()
    run(*MAKE, "gpu-report", f"PYTHON={tmp_path}/image/bin/python", cwd=clone)
    report = (clone / "gpu-report.md").read_text()
    assert report.startswith("# Rehearsal") and "4 of 4 runs timed" in report, report
    assert "\n3 passed.\n" in report and "| bitsandbytes | none |" in report, report
    assert sorted(image.glob("[!_]*")) == before and not (clone / ".venv").exists()

    python = clone / ".venv-bundle/bin/python"
    check = subprocess.run([python, "-m", "pip", "check"], env=ENVIRONMENT, capture_output=True, text=True)
    whole = wheels.keys() - {name.partition("==")[0] for name in ALONE}
    unmet = [line.replace("-", "_").split() for line in check.stdout.splitlines()]
    assert [(words[0], words[3]) for words in unmet if words[0] in whole] == []

    done = run(python, "-c", REFUSALS, *arguments("run"), cwd=tmp_path)  # outside the clone, so our wheel
    assert "GaLoreAdamW8bit needs bitsandbytes" in done.stdout and "Traceback" not in done.stderr
    losses = Folder(tmp_path / "run").column("loss")
    assert len(losses) == 10 and losses[-1] < losses[0] - 1


@pytest.mark.parametrize(
    ("script", "wheel", "message"),
    [
        (["bundle.py", "--python-version=312", "--arch=x86_64"], None, "as in 3.12"),
        (["install.py"], None, "has no wheels"),
        (["install.py"], "cffi-1.0-cp39-cp39-win32.whl", f"make bundle PYTHON_VERSION={PYTHON_VERSION}"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, script, wheel, message):
    shutil.copytree(ROOT / "offline", tmp_path / "offline")
    if wheel:
        (tmp_path / "bundle").mkdir()
        (tmp_path / "bundle" / wheel).touch()
    done = subprocess.run([sys.executable, *script], cwd=tmp_path / "offline", capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr and done.stderr.count("\n") == 1
