"""The sink that reports to Weights & Biases."""

import codecs
import os
import secrets
from collections.abc import Iterable, Mapping
from importlib.util import decode_source
from pathlib import Path
from typing import Any, ClassVar

import wandb
from colossalai.legacy.core import global_context as gpc

from logging_hooks.measure.memory import PeakMemoryHook
from logging_hooks.ranks import get_logger
from logging_hooks.record import Record
from logging_hooks.redaction import redact, redact_source, remember_secrets
from logging_hooks.reduce import require
from logging_hooks.sinks import wandb_client, wandb_labels, wandb_sweep
from logging_hooks.sinks.base import Sink

logger = get_logger(__name__)
DEFAULT_PROJECT = "llm-quant"
# The names that existing dashboards plot.
ALIASES = {"samples_per_sec": "per_step_metrics.samples_per_sec", "tflops": "per_step_metrics.Tflops"}


class WandBHook(Sink):
    """Logs the job to one W&B run, with one `log` a step or an interval. It needs no other hook of ours.

    An argument wins over its WANDB_* variable, and that over our default; tags add up. `config` defaults to
    `gpc.config`, and `base_files` are those that `config_file` builds on. W&B's files go to
    `directory`/wandb. A `run_id` that exists is resumed; its first `steps_logged` steps are not logged again.
    """

    _open: ClassVar["WandBHook | None"] = None

    def __init__(
        self,
        project: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: Iterable[str] = (),
        config: Mapping[str, Any] | None = None,
        config_file: str | os.PathLike[str] | None = None,
        directory: str | os.PathLike[str] | None = None,
        run_id: str | None = None,
        base_files: Iterable[str | os.PathLike[str]] = (),
        steps_logged: int = 0,
        log_steps: int | None = None,
    ) -> None:
        super().__init__(log_steps=log_steps)
        self.project, self.name, self.group, self.run_id = project, name, group, run_id
        self.tags = [tags] if isinstance(tags, str) else list(tags)
        self.config = config
        self.config_file = Path(config_file) if config_file else None
        self.base_files, self.steps_logged = [Path(file) for file in base_files], steps_logged
        self.directory = Path(directory) if directory else None
        self._client: wandb_client.Client | None = None

    def after_hook_is_attached(self, trainer: Any) -> None:
        super().after_hook_is_attached(trainer)
        require(trainer, PeakMemoryHook)
        # Not from `random`: runs with the same seed would share an id.
        self.run_id = self.run_id or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)

    def open(self, trainer: Any) -> None:
        if WandBHook._open is not None:  # its `fit` raised, and the script went on
            WandBHook._open._end()
        config = self.config if self.config is not None else gpc.config or {}
        remember_secrets(config)
        if wandb.run is None and os.environ.get("WANDB_MODE") != "disabled":
            wandb_sweep.check_applied(config)
        WandBHook._open = self
        try:
            self._client = wandb_client.Client(**self._options(config))
            self.run_id = self._client.run.id
        except Exception as error:  # such as a malformed WANDB_* variable, or a full disk
            logger.warning(f"W&B: this run is not recorded, and training goes on. {error}")
            wandb_client.shut_down()
        else:
            for file in [*self.base_files, self.config_file] if self.config_file else ():
                _save_source(self._client, file, config)

    def write(self, record: Record) -> None:
        if self._client is not None and record["step"] > self.steps_logged:
            aliases = {alias: record[name] for name, alias in ALIASES.items() if name in record}
            self._client.log({**record, **aliases})

    def close(self, summary: Record, failed: bool) -> None:
        client, self._client, WandBHook._open = self._client, None, None
        if client is not None:
            client.finish({**summary, "after_train": not failed}, exit_code=int(failed))

    def _options(self, config: Mapping[str, Any]) -> dict[str, Any]:
        self._report_overridden_variables()
        user = wandb_client.user_settings()
        memo = None
        if self.directory and user.mode != "disabled":
            memo = self.directory / "wandb" / f"group-{self.run_id}.txt"
        group = self.group or user.run_group or wandb_labels.launch_time(memo)
        return {
            "id": self.run_id,
            "resume": user.resume or "allow",
            "project": self.project or user.project or DEFAULT_PROJECT,
            "name": self.name or user.run_name or (self.config_file.stem if self.config_file else None),
            "group": group,
            "tags": wandb_labels.run_tags(group, config, [*self.tags, *(user.run_tags or ())]),
            "config": redact({**wandb_labels.job_facts(), **config}),
            "dir": self.directory,
        }

    def _report_overridden_variables(self) -> None:
        arguments = {
            "WANDB_PROJECT": self.project,
            "WANDB_NAME": self.name,
            "WANDB_RUN_GROUP": self.group,
            "WANDB_RUN_ID": self.run_id,
            "WANDB_DIR": self.directory,
        }
        for variable, argument in arguments.items():
            if not argument or os.environ.get(variable, "") in ("", str(argument)):
                continue
            if variable in ("WANDB_PROJECT", "WANDB_RUN_ID") and os.environ.get("WANDB_SWEEP_ID"):
                logger.warning(f"W&B: {argument} is not used, because the sweep sets {variable}.")
            else:
                logger.warning(f"W&B: {variable} is not used, because this run sets it to {argument}.")


def _save_source(client: wandb_client.Client, file: Path, config: Mapping[str, Any]) -> None:
    try:
        data = file.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        source = data.decode("utf-16") if is_utf16 else decode_source(data)
        client.save(file.name, redact_source(source, config))
    except Exception as error:  # its message could quote a line with a secret
        logger.warning(f"W&B: {file} is not saved with the run ({type(error).__name__}).")
