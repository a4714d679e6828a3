import os
import re
import subprocess
import sys

import pytest

# The command's start, and then torch's OpenMP saying what it took.
PROGRAM = "from llm_quant.cli.main import main; main(['status', 'missing']); import torch"


@pytest.mark.slow
@pytest.mark.parametrize(("own", "spins"), [({}, 100), ({"OMP_WAIT_POLICY": "ACTIVE"}, 30_000_000_000)])
def test_waiting_threads_soon_sleep_unless_the_user_chose_otherwise(tmp_path, own, spins):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment.update(own, OMP_DISPLAY_ENV="verbose")
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", done.stderr)) == {str(spins)}
