"""Where another tool's metric is not ours, as its source code has it. Each completes "This metric is ..."."""

from logging_hooks.parsing import formats as tools

_PER_DEVICE = "per device, where ours is the whole job's"
_RECOMPUTED = "per GPU and with recomputed activations counted"
_FLOPS = {
    tools.COLOSSALAI: "from the script's count, often 8 × parameters × tokens, per GPU or per job",
    tools.MEGATRON: "per GPU",
    tools.MEGATRON_BRIDGE: "per GPU",
    tools.MEGATRON_DEEPSPEED: _RECOMPUTED,
    tools.NEOX: _RECOMPUTED,
    tools.TORCHTITAN: "per device",
}
_OTHERS = {
    (tools.COLOSSALAI, "samples_per_sec"): (
        "as ColossalAI printed it, which is too high on several ranks if two hooks read the metric"
    ),
    (tools.NANOGPT, "mfu"): "nanoGPT's own: a running mean, and of an A100's peak whatever the device",
    (tools.TORCHTITAN, "mfu"): (
        "torchtitan's own: of the bf16 peak, or of an A100's on a device that it does not know"
    ),
    (tools.TORCHTITAN, "peak_memory_bytes"): "the memory that was reserved, where ours is what was allocated",
    (tools.TRANSFORMERS, "samples_per_sec"): "a mean since the start, with validation and saving in it",
    (tools.TRANSFORMERS, "tokens_per_sec"): "a mean since the start, with validation and saving in it",
}


def scope(tool: str, rate: str) -> str:
    is_per_device = rate == "tokens_per_sec" and tool not in (tools.TRANSFORMERS, tools.COLOSSALAI)
    return "per device" if is_per_device else "whole job"


def definition(tool: str, metric: str) -> str | None:
    if (tool, metric) in _OTHERS:
        return _OTHERS[tool, metric]
    if metric in ("tflops", "mfu"):
        how = f", {_FLOPS[tool]}" if metric == "tflops" and tool in _FLOPS else ""
        return f"by {tool}'s own definition{how}"
    return _PER_DEVICE if scope(tool, metric) == "per device" else None
