"""`llm-quant train` as a script, for tools that start one, such as `wandb agent`."""

import runpy
import sys

sys.argv.insert(1, "train")
runpy.run_module("llm_quant", run_name="__main__")
