"""Imported once by the process that `tests.ranks` forks from."""

import wandb  # noqa: F401

import llm_quant.cli.train_report
import llm_quant.run_setup.run  # noqa: F401
