"""Fill bundle/ with the wheels that a GPU machine lacks, going by image.txt. It needs only pip."""

import argparse
import fnmatch
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUNDLE = ROOT / "bundle"

# Pure Python. They are taken without what they declare: another torch, and packages that no run needs.
ALONE = ("colossalai==0.5.0", "titans==0.0.7", "contexttimer", "galore_torch")
# With all that they require.
WHOLE = ("wandb", "fabric", "backports.zstd", "gguf")
OLDEST_GLIBC, GLIBC = 5, 28  # minor versions


def image_has(name: str) -> bool:
    patterns = re.sub("#.*", "", (ROOT / "offline/image.txt").read_text()).split()
    return any(fnmatch.fnmatch(re.sub(r"[_.]", "-", name.lower()), pattern) for pattern in patterns)


def pip(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", *arguments, "--quiet", "--constraint=constraints.txt"]
    if subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(f"`pip {arguments[0]}` failed, as it says above. {BUNDLE.name}/ is unchanged.")


def collect(folder: str, python_version: str, arch: str) -> None:
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(OLDEST_GLIBC, GLIBC + 1))]
    target = [f"--python-version={python_version}", *(f"--platform={tag}_{arch}" for tag in tags)]
    pip("download", f"--dest={folder}", "--only-binary=:all:", *target, *WHOLE)
    shutil.rmtree(ROOT / "build/lib", ignore_errors=True)  # setuptools would pack what an earlier build left
    pip("wheel", f"--wheel-dir={folder}", "--no-deps", *ALONE, ".")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", required=True)
    parser.add_argument("--arch", required=True, choices=("x86_64", "aarch64"))
    arguments = parser.parse_args()
    if not re.fullmatch(r"3\.[1-9]\d(\.\d+)?", arguments.python_version):
        parser.exit(2, f"PYTHON_VERSION is {arguments.python_version}. Give 3.10 or later, as in 3.12.\n")
    with tempfile.TemporaryDirectory() as folder:
        collect(folder, arguments.python_version, arguments.arch)
        BUNDLE.mkdir(exist_ok=True)
        for wheel in BUNDLE.glob("*.whl"):
            wheel.unlink()
        for wheel in Path(folder).glob("*.whl"):
            if not image_has(wheel.name.partition("-")[0]):
                shutil.move(wheel, BUNDLE)
    sizes = [wheel.stat().st_size for wheel in BUNDLE.glob("*.whl")]
    target = f"Python {arguments.python_version} on {arguments.arch}"
    print(f"{BUNDLE.name}/ has {len(sizes)} wheels for {target}, {sum(sizes) / 2**20:.1f} MiB in all.")


if __name__ == "__main__":
    main()
