"""torchao's int8 weights, and PEFT on bitsandbytes' 4 bits, on transformers' Llama. See stored_weights.py.

Each gets the memory-saving settings of our run, as far as it has them.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from llm_quant.config import RunConfig, load_config
from llm_quant.run_setup.check.run import check_run

Step = Callable[[torch.Tensor], None]


def llama(config: RunConfig, device: str) -> LlamaForCausalLM:
    """Build transformers' model in the shape of our config's."""
    settings = LlamaConfig(**check_run(config, 1).spec.skeleton().transformers_config(), use_cache=False)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(settings, torch_dtype=torch.bfloat16)


def with_torchao(model: nn.Module, is_stored: bool = True) -> Step:
    """Train all weights with torchao's 4-bit Adam, which steps in backward as in PyTorch's tutorial."""
    from torchao import quantize_
    from torchao.optim import AdamW4bit
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training

    if is_stored:
        quantize_(model, int8_weight_only_quantized_training())
    optimizers = {param: AdamW4bit([param], 2e-5) for param in model.parameters()}

    def update(param: torch.Tensor) -> None:
        optimizers[param].step()
        param.grad = None

    for param in optimizers:
        param.register_post_accumulate_grad_hook(update)
    return lambda ids: model(ids, labels=ids).loss.backward()


def with_peft(model: Any) -> Step:
    """Train adapters of rank 16 on NF4 with quantized scales, as in QLoRA. The rest stays in bf16."""
    from bitsandbytes.nn import Linear4bit, Params4bit
    from peft import LoraConfig, get_peft_model

    layers = {name: each for name, each in model.model.named_modules() if isinstance(each, nn.Linear)}
    for name in list(layers):
        weight = layers.pop(name).weight.detach()
        packed = Linear4bit(*weight.T.shape, False, torch.bfloat16, quant_type="nf4", device="meta")
        packed.weight = Params4bit(weight, False, quant_type="nf4", module=packed)
        model.model.set_submodule(name, packed.to(weight.device))
    model.is_loaded_in_4bit = True
    adapters = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(model, adapters, autocast_adapter_dtype=False)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)

    def step(ids: torch.Tensor) -> None:
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def peak_on_gpu(prepare: Callable[[Any], Step], config: Path, overrides: list[str]) -> int:
    """Return the allocator's peak in the second step, uncompiled and checkpointed."""
    run = load_config(config, overrides)
    model = llama(run, "cuda")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    step = prepare(model)
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        step(torch.zeros(run.batch_size, run.seq_length, dtype=torch.long, device="cuda"))
    return torch.cuda.max_memory_allocated()


def torchao_seconds(config: RunConfig, steps: int) -> list[list[float]]:
    """Time compiled steps with bf16 weights and with torchao's int8 weights, in turns."""
    device, trainers = "cuda" if torch.cuda.is_available() else "cpu", []
    for is_stored in (False, True):
        model = llama(config, device)
        trainers.append(with_torchao(model, is_stored))
        for block in model.model.layers:
            block.compile()
    ids = torch.randint(256, (config.batch_size, config.seq_length), device=device)

    def seconds(step: Step) -> float:
        began = time.perf_counter()
        step(ids)
        if device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - began

    rounds = [[seconds(step) for step in trainers] for _ in range(2 + steps)][2:]
    return [list(each) for each in zip(*rounds, strict=True)]
