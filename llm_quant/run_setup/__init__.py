"""Turns a config into the plugin, engine and trainer of `colossal`, which hold the training loop itself.

`check` settles the model and layout, `build` makes the engine, `hooks` adds what measures and saves the run,
and `run` takes a rank through these and starts the trainer.
"""

from llm_quant import compat

compat.install()  # before any module of this package imports ColossalAI
