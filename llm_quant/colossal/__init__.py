"""The training loop: our subclasses of ColossalAI's plugin, engine and trainer, and the launch of its ranks.

`plugin` distributes a model and sets its precision, `engine` runs one optimizer step, and `trainer` runs the
steps and their hooks. They know nothing of config files or run folders, so a script of one's own can use
them. `run_setup` builds them from a config.
"""

from llm_quant import compat

compat.install()  # before any module of this package imports ColossalAI
