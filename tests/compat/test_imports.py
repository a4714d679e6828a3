"""No order of imports matters. test_quiet.py has the orders in which ours come before the dependencies."""

import graphlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compat import import_orders


@pytest.mark.slow
def test_any_public_module_can_come_first_and_after_the_dependencies():
    command = [sys.executable, "-m", import_orders.__name__]
    environment = {**os.environ, "TORCH_WARM_POOL": "0"}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.stdout.count(" ok\n") == 1 + len(import_orders.PUBLIC), done.stdout + done.stderr


def test_no_module_is_in_an_import_cycle():
    """`make lint` finds cycles among siblings, but not those between a package and one of its own modules."""
    grimp = pytest.importorskip("grimp")
    graph = grimp.build_graph("llm_quant", "logging_hooks", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(graph.modules)
