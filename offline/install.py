"""Install bundle/ into .venv-bundle, which sees this Python's packages and changes none of them."""

import platform
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PREFIX = ROOT / ".venv-bundle"


def refuse(message: str) -> None:
    print(message, file=sys.stderr)
    sys.exit(2)


def main() -> None:
    version = ".".join(platform.python_version_tuple()[:2])
    remedy = f"Run `make bundle PYTHON_VERSION={version} ARCH={platform.machine()}` where there is internet."
    if not (wheels := sorted(ROOT.glob("bundle/*.whl"))):
        refuse(f"bundle/ has no wheels. {remedy}")
    if Path(sys.prefix).resolve() == PREFIX:
        refuse(f"{PREFIX.name} cannot be rebuilt from within itself. Run `deactivate` first.")
    venv.create(PREFIX, symlinks=True, clear=True)
    # Not --system-site-packages, which would miss them where this Python is itself a virtual environment.
    borrowed = "".join(f"import site; site.addsitedir({folder!r})\n" for folder in sys.path[1:])
    (next(PREFIX.glob("lib/*/site-packages")) / "image.pth").write_text(borrowed)
    options = ["--quiet", "--disable-pip-version-check", "--no-index", "--no-deps", "--ignore-installed"]
    command = [f"{PREFIX}/bin/python", "-m", "pip", "install", *options, *map(str, wheels)]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    if "not a supported wheel" in done.stderr:
        refuse(f"bundle/ is for another Python or machine. {remedy}")
    if done.returncode:
        sys.exit(done.stderr)
    print(f"Installed. Run `. {PREFIX.name}/bin/activate` to use it.")


if __name__ == "__main__":
    main()
