"""Send an imported log to W&B, as a run of its own."""

from llm_quant.errors import RunError
from llm_quant.experiments.publish import wandb_run
from llm_quant.runs.folder import RunFolder
from logging_hooks.jsonl import iter_metrics
from logging_hooks.record import Record


def upload(folder: RunFolder) -> None:
    summary = folder.read_summary() or {}
    imported = summary.pop("imported")
    # Under our names, these would share a chart with figures that mean something else.
    names = {"tflops": "imported/tflops", "mfu": "imported/mfu"}
    if imported["scope"].get("tokens_per_sec") == "per device":
        names["tokens_per_sec"] = "imported/tokens_per_sec_per_device"

    def renamed(row: Record) -> Record:
        return {names.get(name, name): value for name, value in row.items()}

    try:
        with wandb_run(
            folder.path.resolve().name,
            renamed(summary),
            job_type="import",
            tags=["imported", imported["tool"]],
            config={"imported": imported},
            dir=folder.path,
        ) as run:
            for row in iter_metrics(folder.metrics_file):
                run.log(renamed(row))
    except Exception as error:
        raise RunError(f"{folder.path} is written, but was not sent to W&B. {error}") from None
