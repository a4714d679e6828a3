import contextlib
import shutil

import pytest
import torch

from tests.null_gpu.processes import NullGPUs


@pytest.fixture(scope="module")
def null_gpus(require):
    """`null_gpus(model, ranks)`. Only the latest are kept, since each process takes a GiB."""
    if not torch.version.cuda:
        pytest.skip("needs a CUDA build of torch")
    require(shutil.which("gcc") and shutil.which("nm"), "gcc and nm")
    latest = {}
    with contextlib.ExitStack() as stack:

        def null_gpus(model, ranks=1):
            if (model, ranks) not in latest:
                stack.close()
                latest.clear()
                latest[model, ranks] = stack.enter_context(NullGPUs(model, ranks))
            return latest[model, ranks]

        yield null_gpus
