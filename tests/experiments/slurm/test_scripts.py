"""Site settings and the scripts that follow from them, on a machine with no SLURM."""

import subprocess
from pathlib import Path

import pytest

from llm_quant.experiments.slurm.script import SAVE_SECONDS, refreshed, requeue_options
from llm_quant.experiments.slurm.site import Site, read_site, resources_for
from tests.experiments.sweeps import SECRET, files_with, states, sweep, write_sweep
from tests.train import TINY, write_config

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def _no_slurm(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


def directives(script):
    lines = [line.removeprefix("#SBATCH --") for line in script.read_text().splitlines() if "#SBATCH" in line]
    return {name: value for name, _, value in (line.partition("=") for line in lines)}


def write_scripts(tmp_path, text, *flags, site=None, code=0):
    if site is not None:
        (tmp_path / "cluster.py").write_text(site)
        flags = (*flags, f"--site={tmp_path}/cluster.py")
    sweep(write_sweep(tmp_path, text), tmp_path / "out", "--slurm", "--dry-run", *flags, code=code)
    return sorted(tmp_path.glob("out/slurm/*.sbatch"))


def test_with_no_site_it_asks_for_nothing_and_says_so(tmp_path, capsys):
    (script,) = write_scripts(tmp_path, "", "--seeds", 1, 2)
    asked = directives(script)
    assert asked["array"] == "0-1" and not asked.keys() & {"gres", "mem", "partition", "time", "account"}
    assert "no GPU, no memory, no partition" in capsys.readouterr().err
    assert set(states(tmp_path / "out").values()) == {"pending"}
    subprocess.run(["/bin/bash", "-n", script], check=True)


def test_one_array_for_each_shape_split_at_the_limit(tmp_path):
    text = """axes = {
        "size": {"one": {"ranks": 1}, "wide": {"ranks": 8, "slurm.time": "1-0"}},
        "SEED": [1, 2, 3],
    }"""
    site = 'partition = "a"\naccount = 123\ngpus = 4\ngpu_type = "a40"\ntime = 90\nsetup = "module load x"'
    flags = ["--partition=b", "--array-limit=2", "--throttle=5", "--memory=8 GB", "--setup=conda activate y"]
    scripts = write_scripts(tmp_path, text, *flags, site=site)
    keys = ("array", "nodes", "ntasks-per-node", "gres", "time")
    assert [[directives(script)[key] for key in keys] for script in scripts] == [
        ["0-1%5", "1", "1", "gpu:a40:1", "90"],
        ["0-0%5", "1", "1", "gpu:a40:1", "90"],
        ["0-1%5", "2", "4", "gpu:a40:4", "1-0"],
        ["0-0%5", "2", "4", "gpu:a40:4", "1-0"],
    ]
    assert [directives(scripts[0])[key] for key in ("partition", "account", "mem")] == ["b", "123", "8G"]
    assert "module load x\nconda activate y\n" in scripts[0].read_text()


@pytest.mark.parametrize(
    ("site", "ranks", "least", "shape"),
    [
        (Site(), None, 4, (1, 4)),
        (Site(nodes=2), None, 1, (2, 1)),
        (Site(gpus=4), None, 1, (1, 4)),
        (Site(gpus=4), None, 8, (2, 4)),
        (Site(gpus=4, nodes=3), None, 2, (3, 4)),
        (Site(gpus=4), 6, 1, (2, 3)),
        (Site(gpus=4, nodes=2), 1, 1, (1, 1)),
    ],
)
def test_nodes_and_ranks(site, ranks, least, shape):
    resources = resources_for(site, {}, ranks, least)
    assert (resources.nodes, resources.tasks_per_node) == shape


@pytest.mark.parametrize(
    ("site", "flags", "message"),
    [
        ('partiton = "a"', [], "Did you mean partition?"),
        ('PARTITION = "a"', [], "Did you mean partition?"),
        ('mem = "8G"', [], "Did you mean memory?"),
        ('partition = "a\\n#SBATCH --exclusive"', [], "without spaces"),
        ('time = "4h"', [], "HOURS:MINUTES:SECONDS"),
        ('time = "2:00"', [], "is 120 s"),
        ("memory = 64", [], "with a unit"),
        ('gpu_type = "a40"', [], "Set gpus too"),
        ('options = ["--gres=gpu:2"]', [], "Use gpus."),
        ('options = ["-C a100"]', [], "a long option"),
        (f'setup = ["true", "export WANDB_API_KEY={SECRET}"]', [], "line 2 holds a secret"),
        (f'setup = "wandb login {"0123456789" * 4}"', [], "line 1 holds a secret"),
        ("gpus = 2", ["--ranks=5"], "5 ranks do not fit evenly"),
        ("", ["--nodes=0"], "--nodes = 0"),
        ("", ["--jobs=2"], "use --throttle"),
    ],
)
def test_a_bad_site_gets_one_message(tmp_path, capsys, site, flags, message):
    assert not write_scripts(tmp_path, "", *flags, site=site, code=2)
    error = capsys.readouterr().err
    assert message in error and SECRET not in error


def test_submitting_needs_sbatch(tmp_path, capsys):
    sweep(TINY, tmp_path / "out", "--slurm", code=2)
    assert "add --dry-run" in capsys.readouterr().err


def test_no_secret_is_written(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", f"{SECRET}-environment")
    config = write_config(tmp_path, f'DB_PASSWORD = "{SECRET}-file"\nHF_TOKEN = ""\nSEED = len(HF_TOKEN)')
    flags = [f"--set=HF_TOKEN={SECRET}-flag", "--setup=export HF_TOKEN=$(cat ~/token)"]
    sweep(config, tmp_path / "out", "--slurm", "--dry-run", *flags)
    printed = "".join(capsys.readouterr())
    assert not files_with(SECRET, tmp_path / "out") and SECRET not in printed
    assert "LLM_QUANT_SECRET_1, LLM_QUANT_SECRET_2" in printed
    script = (tmp_path / "out/slurm/array1.sbatch").read_text()
    assert "--set '$LLM_QUANT_SECRET_" in script  # which the shell does not expand into srun's command line


def test_the_ready_files_are_current():
    for name in ("train", "array", "quantize"):
        text = (ROOT / f"slurm/{name}.sbatch").read_text()
        assert refreshed(text) == refreshed(text.replace("--wait=60", "--wait=1")) == text
        assert all(f"#SBATCH {option}\n" in text for option in requeue_options(SAVE_SECONDS))
    assert read_site(ROOT / "slurm/example_site.py", {}).gpus == 1
