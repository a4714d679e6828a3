"""Imported once by the process that `tests.ranks` forks from."""

import wandb  # noqa: F401

from llm_quant import compat

compat.install()

import llm_quant.cli.train_report  # noqa: E402
import llm_quant.run_setup.run  # noqa: E402, F401
