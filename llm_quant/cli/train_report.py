"""What `train` prints before and after the progress display."""

import logging
import math
import shlex
from typing import Any

from rich import box
from rich.console import Console
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.cli.output import print_error, printable, size
from llm_quant.cli.profile_report import show_profile
from llm_quant.inference.generate import generate
from llm_quant.inference.load import load_model
from llm_quant.runs.folder import RunFolder
from logging_hooks.redaction import scrub

logger = logging.getLogger(__name__)

_UPDATES = {None: "exact", "master": "fp32 master", "stochastic": "stochastic", "nearest": "nearest"}
_DEMO_PROMPT = "def "
_LOG_WIDTH = 120


class TrainReport:
    keeps_folder = True

    def __init__(self, is_heard: bool, is_demo: bool) -> None:
        self.console = Console(quiet=not is_heard, highlight=False, markup=False, emoji=False)
        if not self.console.is_terminal:
            self.console.width = _LOG_WIDTH
        self._is_demo = is_demo and is_heard

    def say(self, text: str, style: str = "") -> None:
        self.console.print(Text(printable(text), style), soft_wrap=True)

    def notice(self, text: str) -> None:
        self.say(scrub(text), "yellow")

    def error(self, text: str) -> None:
        print_error(text)

    def started(self, record: dict[str, Any], folder: RunFolder) -> None:
        model, data, device = record["model"], record["data"], record["devices"][0]
        steps, batch = record["schedule"]["steps"], record["global_batch"]
        threads = f", {device['threads']} thread(s) a rank" if "threads" in device else ""
        lines = {
            "model": f"{model['type']}: {record['params']:,} parameters, {model['depth']} layers, "
            f"{model['hidden_size']} wide, {record['flops_per_token']:,} FLOPs per token",
            "data": f"{data['source']}: {data['train_tokens']:,} training tokens ({data['tokenizer']})",
            "valid.": _validation(record),
            "steps": f"{steps:,} ({steps / record['steps_per_epoch']:.3g} epochs), "
            f"at a global batch of {batch:,} × {record['seq_length']:,} tokens",
            "layout": f"{record['layout']['summary']} on {device['name']}{threads}",
        }
        if self.keeps_folder:
            lines["folder"] = str(folder.path)
        for label, text in lines.items():
            self.console.print(Text.assemble((f"{label:8}", "bold"), printable(text)), soft_wrap=True)
        self.console.print(precision_table(record["precision"]))
        is_tied = any(part["component"] == "head" and not part["params"] for part in record["precision"])
        if is_tied and model["head_dtype"] != model["embed_dtype"]:
            self.say(
                f"The head is tied: it casts the embedding's {model['embed_dtype']} weight to "
                f"{model['head_dtype']} at each use, and its gradient is added in {model['embed_dtype']}."
            )
        if not all(part["native"] for part in record["precision"]):
            self.say(
                "Emulated: the rounding is real, so the loss holds. The speed is not that of the format."
            )

    def ended(self, record: dict[str, Any], summary: dict[str, Any], folder: RunFolder) -> None:
        self.console.print(summary_table(record, summary))
        show_profile(self.console, summary, record["devices"][0]["type"])
        if summary.get("worse_than_guessing"):
            guessing = math.log(record["data"]["vocab_size"])
            self.say(
                f"Warning: the loss is worse than guessing, which gives {guessing:.3g}. "
                "Check the learning rate, the warm-up and the number of steps.",
                "bold red",
            )
        if summary["status"] == "stopped":
            again = f"the same command with --out {shlex.quote(str(folder.path))}"
            logger.warning(f"Stopped and saved after step {summary['steps']:,}. To continue, run {again}")
        elif self._is_demo:
            source = open_pretrained(str(folder.path))
            text = generate(
                load_model(source), source.tokenizer(), _DEMO_PROMPT, window=source.window, max_tokens=240
            )
            self.console.print(
                Panel(Text(printable(_DEMO_PROMPT + text)), title="sample", title_align="left", width=80)
            )
        self.say(f"The run is in {folder.path}", "bold")


class ProfileReport(TrainReport):
    """The run behind a profile is thrown away, so its folder and its end go unmentioned."""

    keeps_folder = False

    def ended(self, record: dict[str, Any], summary: dict[str, Any], folder: RunFolder) -> None:
        pass


def _validation(record: dict[str, Any]) -> str:
    data, windows, length = record["data"], *(record["validation"][key] for key in ("windows", "length"))
    if not windows:
        return "no validation tokens"
    source = f"{data['validation_source']}: " if data["validation_source"] else ""
    scored = f"each validation scores {windows * (length - 1):,}"
    if length < record["seq_length"]:
        scored += f", in windows of only {length:,}"
    return f"{source}{data['validation_tokens']:,} validation tokens, of which {scored}"


def precision_table(parts: list[dict[str, Any]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in ("component", "parameters", "stored as", "updates", "recipe", "computed in", ""):
        table.add_column(column, justify="right" if column == "parameters" else "left", overflow="fold")
    for part in parts:
        is_split = sum(other["component"] == part["component"] for other in parts) > 1
        table.add_row(
            part["component"] + f" ({part['layers']} layers)" * is_split,
            f"{part['params']:,}" if part["params"] else "tied",
            part["stored"],
            _UPDATES[part["update"]],
            Text(printable(part["recipe"] or "-")),
            part["computed"],
            Text("native", "green") if part["native"] else Text("emulated", "yellow"),
        )
    return table


def summary_table(record: dict[str, Any], summary: dict[str, Any]) -> Table:
    is_emulated = not all(part["native"] for part in record["precision"])
    speed = " (emulated)" * is_emulated
    peak = ", of the measured peak" * (summary.get("peak_source") == "measured")
    val_step = summary.get("val_step", summary.get("steps"))
    when = "" if val_step == summary.get("steps") else f" at step {val_step:,}"
    rows: dict[str, tuple[str, Any]] = {
        "status": ("status", str),
        "steps": ("steps", "{:,}".format),
        "loss": ("loss", "{:.4f}".format),
        "val_loss": (f"validation loss{when}", "{:.4f}".format),
        "loss_scale": ("loss scale", "{:,.10g}".format),
        "skipped_steps": ("skipped steps", "{:,}".format),
        "nan_steps": ("NaN steps", "{:,}".format),
        "samples_per_sec": (f"samples/s{speed}", "{:,.2f}".format),
        "tokens_per_sec": (f"tokens/s{speed}", "{:,.0f}".format),
        "tflops": (f"TFLOP/s per device{speed}", "{:#.3g}".format),
        "mfu": (f"MFU{peak}{speed}", "{:.1f}%".format),
        "state_bytes": ("weights, gradients, optimizer", size),
        "peak_memory_bytes": ("peak memory", size),
        "memory/allocated_bytes": ("allocated between steps", size),
        "memory/reserved_bytes": ("reserved", size),
        "memory/peak_reserved_bytes": ("peak reserved", size),
    }
    table = Table(box=box.ROUNDED, show_header=False)
    table.add_column()
    table.add_column(justify="right", style="bold")
    for key, (label, show) in rows.items():
        if key in summary and (summary[key] or not key.endswith("_steps")):
            table.add_row(label, summary[key] if isinstance(summary[key], str) else show(summary[key]))
    return table
