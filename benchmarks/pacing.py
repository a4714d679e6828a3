"""The hook that makes `llm-quant train` wait for its turn before each step."""

import json
from pathlib import Path
from typing import Any

from colossalai.legacy.trainer.hooks import BaseHook
from turns import wait_for_turn


class TakeTurns(BaseHook):
    def __init__(self, run_folder: str) -> None:
        super().__init__(priority=0)
        self._record = Path(run_folder, "config.json")

    def before_train(self, trainer: Any) -> None:
        self._native = all(part["native"] for part in json.loads(self._record.read_text())["precision"])

    def before_train_iter(self, trainer: Any) -> None:
        wait_for_turn(self._native)
