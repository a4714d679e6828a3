"""What other tools print: how each kind of record starts, the labels inside it, and their units.

In a pattern, `#` is the value, `@` its unit, `~` any other whole number, and a space any short gap or none.
No pattern may repeat without a bound: that keeps the time linear in the length of a log. Spellings are
listed one by one because `re` is much quicker to rule out a pattern that begins with a plain character.
"""

from decimal import Decimal
from typing import Literal, NamedTuple

# A record covers one step (on a line or in a progress bar), many steps, or a validation.
Kind = Literal["step", "bar", "overall", "validation", "ignored"]

COLOSSALAI, DEEPSPEED, NANOGPT, NEOX = "ColossalAI", "DeepSpeed", "nanoGPT", "GPT-NeoX"
MEGATRON, MEGATRON_DEEPSPEED = "Megatron-LM", "Megatron-DeepSpeed"
TORCHTITAN, TRANSFORMERS = "torchtitan", "transformers"
# Their lines name no step, so they are kept apart from those of the tool that they run on.
MEGATRON_BRIDGE, SCRIPT = "Megatron-Bridge", "a ColossalAI script"


class Start(NamedTuple):
    tool: str
    kind: Kind
    pattern: str  # its value is the step
    weak: bool = False  # inside another record, this is just one of its fields


_QUOTE = "['\"]"
_OPEN = rf"{_QUOTE}?(?:(?:tensor|np\.float\d\d)\()?"
_MEASURED = rf"{_QUOTE}: (?={_OPEN}(?:-?\d|-?(?i:nan|inf)))"  # in a printed config, the loss is a name
_NOT_TRAINING = r"(?:e|id|(?:id|u)?at(?:e|ion|ing)|ing)?(?![\w/.-])(?:\]?:? (?:step|iter|Epoch|\[~))?"
# A terminal's edge or a kill can cut 2.5e-5 to 2.5, so these values count only if they are seen to end.
_IN_BAR = r"#(?=[,\])])"
_IN_ROW = r"#(?:(?<=[Ee][+-]\d\d)|(?<=nan|NAN|inf|INF)|(?= \|))"
_PEAK = r" (?:CUDA |device )?memory(?: usage)? [=:] # @"


def _in_dict(key: str) -> str:
    return rf"{key}(?<={_QUOTE}{key}){_QUOTE}: {_OPEN}#(?= [,}})'\"])"


# Where two match at one place, the first wins.
STARTS = (
    Start(COLOSSALAI, "bar", r"Epoch (?:~ / Train\]|\[~/~\]|~): ~%"),
    Start(COLOSSALAI, "bar", r"Train\]: ~%"),
    Start(COLOSSALAI, "overall", r"Epoch ~ / Train\]"),
    Start(COLOSSALAI, "validation", r"Epoch ~ / Test\]: (?=Loss|Accuracy)"),
    Start(COLOSSALAI, "step", r"#/~\] (?=Loss:)"),
    Start(COLOSSALAI, "overall", r"[\dni][\d.,e+anf-]{0,40} samples?_per_sec\b", weak=True),
    # After a | it is a field of a line whose heading is lost, and that may be a test's.
    Start(COLOSSALAI, "overall", r"Throughput(?<!\|\sThroughput) [=:]", weak=True),
    # The line before it, "Generate 512 samples, throughput: ...", is of inference.
    Start(COLOSSALAI, "overall", r"Train ~ samples, (?=throughput:)"),
    # Without their heading, these are recognized as training records by the learning rate.
    Start(COLOSSALAI, "overall", r"Loss = \S{1,32} \| LR =", weak=True),
    Start(COLOSSALAI, "bar", r"loss(?<=(?:it|/s),\sloss)=\S{1,32}, lr=", weak=True),
    Start(COLOSSALAI, "overall", r"Median TFLOPS", weak=True),
    Start(COLOSSALAI, "overall", r"GPU: allocated", weak=True),
    Start(COLOSSALAI, "overall", r"[MmPp](?:ax|eak) (?:CUDA |device )?memory usage", weak=True),
    Start(SCRIPT, "step", r"Step time(?<![,|]\sStep\stime): (?=\d)", weak=True),
    Start(MEGATRON_BRIDGE, "step", r"Step Time : (?=\d)", weak=True),
    Start(NEOX, "step", r"samples/sec: [\w.]{1,32} \| iteration #/ ~ \|"),
    Start(MEGATRON_DEEPSPEED, "step", r"iteration #/ ~ \| consumed samples: ~ \| consumed tokens"),
    Start(MEGATRON, "step", r"iteration:? #/ ~ \|"),
    Start(MEGATRON, "overall", r"after # iterations\)? memory \(MB\)"),
    Start(MEGATRON, "validation", r"validation (?:loss|results) at iteration #(?: on validation set)? \|"),
    Start(MEGATRON, "validation", r"validation (?:loss|results) at the end of training for val\b"),
    Start(DEEPSPEED, "step", r"\d\d{0,9}/#, (?=(?:RunningAvg)?SamplesPerSec=)"),
    Start(DEEPSPEED, "step", r"epoch=~/micro_step=~/global_step=#,"),
    Start(DEEPSPEED, "step", r"step=#, skipped="),
    Start(DEEPSPEED, "step", r"steps: # (?=loss:)"),
    Start(TRANSFORMERS, "step", rf"loss(?<=\{{{_QUOTE}loss){_MEASURED}"),
    Start(
        TRANSFORMERS,
        "step",
        rf"loss{_MEASURED}[^\s,]{{1,32}}, {_QUOTE}(?:grad_norm|learning_rate)",
        weak=True,
    ),
    Start(TRANSFORMERS, "overall", rf"train_runtime(?<=\{{{_QUOTE}train_runtime){_QUOTE}:"),
    Start(TRANSFORMERS, "validation", rf"eval_loss{_QUOTE}:"),
    Start(TORCHTITAN, "step", r"step: # (?=loss:)"),
    Start(TORCHTITAN, "validation", r"validate step: #"),
    Start(NANOGPT, "step", r"iter #: (?=loss)"),
    Start(NANOGPT, "overall", r"step #: (?=train loss)"),
    Start(NANOGPT, "overall", r"time per iteration:", weak=True),
    Start(NANOGPT, "validation", r"val loss(?<=,\sval\sloss)"),
    *(Start("", "ignored", word + _NOT_TRAINING) for word in ("[Ee]val", "[Vv]al", "[Tt]est")),
)

# A message with none of these holds no record. Most of a log is passed over on this test alone.
CUES = (
    *("oss", "iteration", "Epoch", "Train]", "hroughput", "per_sec", "PerSec"),
    *("emory", "allocated", "skipped=", "train_runtime", "TFLOPS", "Step "),
)

LABELS = {
    "loss": (
        r"Loss [=:] #",
        r"loss:? (?!-)#",  # torchtitan prints -1 on a pipeline stage that has none
        rf"loss={_OPEN}{_IN_BAR}",
        rf"lm[_\s]loss(?: value)?:? {_IN_ROW}",
        r"train loss #",
        r"val loss #",
        *map(_in_dict, ("loss", "train_loss", "eval_loss")),
    ),
    "lr": (
        r"LR = #",
        r"lr: #",
        rf"lr=\[?{_OPEN}{_IN_BAR}",
        rf"learning rate:? {_IN_ROW}",
        _in_dict("learning_rate"),
    ),
    "grad_norm": (r"grad[_\s]norm: #", _in_dict("grad_norm")),
    "step_time_s": (
        r"elapsed time per iteration \(@\): #",
        r"iter time \(@\): #",
        r"Step [Tt]ime [=:] # @",
        r"Step time: #$",  # with no unit, it is in seconds
        r"time(?: per iteration:)? # @",
    ),
    "samples_per_sec": (
        r"# samples?(?:_per_sec|/sec|/s)\b(?!:)",
        r"samples(?:/sec| per second): #",
        r"SamplesPerSec=#",
        r"CurrSamplesPerSec=#",
        r"Throughput = (?!0(?![\d.]))#(?! \w{1,16}[_/])",  # 0 means that the hook ignored every step
        rf"throughput={_IN_BAR}",
        _in_dict("train_samples_per_second"),
    ),
    "tokens_per_sec": (
        r"[tw]ps: #",
        r"Throughput = # tokens/sec(?!/)",
        r"tokens(?: per gpu per second \(tgs\)|/sec/gpu): #",
        _in_dict("train_tokens_per_second"),
    ),
    "tflops": (
        r"# Tflops\b",
        r"TFLOP[Ss](?:/GPU| per GPU)? [=:] #",
        r"tflops: #",
        rf"tflops={_IN_BAR}",
        r"Median TFLOPS is #",
        r"throughput per GPU \(TFLOP/s/GPU\): #",
        r"# (?:MODEL_)?TFLOP/s/GPU",
        r"approx flops per GPU: #@",
    ),
    "mfu": (r"mfu:? #%", r"MFU: #%"),
    "peak_memory_bytes": (
        rf"[Mm]ax{_PEAK}",
        rf"[Pp]eak{_PEAK}",
        r"max allocated # @",
        r"iterations\)? memory \(@\) \| allocated: [\d.]{1,32} \| max allocated: #",
        r"MaxMemAllocated=#@",
        r"memory: #@\(",
    ),
}

# All these tools mean powers of 1024 by MB and GB.
UNITS = {
    "step_time_s": {"s": Decimal(1), "ms": Decimal("0.001")},
    "tflops": {f"{prefix}FLOPS": Decimal(1000) ** (power - 3) for power, prefix in enumerate("KMGTPE")},
    "peak_memory_bytes": {
        f"{prefix}{suffix}": Decimal(1024) ** power
        for power, prefix in enumerate("KMGT", 1)
        for suffix in ("B", "iB")
    },
}
