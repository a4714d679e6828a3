"""A W&B run for a result that is no training run."""

import os
from collections.abc import Iterable
from typing import Any

from llm_quant.compat import import_colossalai_quietly
from llm_quant.errors import RunError
from logging_hooks.record import Record
from logging_hooks.redaction import redact
from logging_hooks.sinks import wandb_sweep


class Disabled(RunError):
    """The user has switched W&B off."""


def publish(
    name: str, summary: Record, rows: Iterable[Record], group: str | None = None, **options: Any
) -> None:
    """Log a W&B run, offline if no server answers. W&B's own variables override project, group and name."""
    import_colossalai_quietly()  # the client brings it along
    from logging_hooks.sinks import wandb_client
    from logging_hooks.sinks.wandb_hook import DEFAULT_PROJECT

    try:
        user = wandb_client.user_settings()
        if user.mode == "disabled":
            raise Disabled("W&B is disabled. Unset WANDB_MODE, or run `wandb enabled`.")
        if os.environ.get(wandb_sweep.VARIABLE):
            raise RunError("Under `wandb agent`, W&B would show it as a trial. Send it from another shell.")
        client = wandb_client.Client(
            project=user.project or DEFAULT_PROJECT,
            name=user.run_name or name,
            group=user.run_group or group,
            tags=[*options.pop("tags", ()), *(user.run_tags or ())],
            config=redact(options.pop("config", {})),
            **options,
        )
        for row in rows:
            client.run.log(row)
    except Exception:  # such as a malformed WANDB_* variable, or a full disk
        wandb_client.shut_down()
        raise
    client.finish(redact(summary), exit_code=0)
