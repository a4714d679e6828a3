"""`llm-quant train` as a script, for tools that start one: `wandb agent`, or a launcher of your own."""

import sys

from llm_quant.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
