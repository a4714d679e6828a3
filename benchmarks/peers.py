"""Train GPT-2 small with another library, as its own documentation recommends. speed.py starts this."""

import argparse
import contextlib
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from turns import wait_for_turn
from workload import BATCH_SIZE, KEEP_MEMORY, PEERS, SEQ_LENGTH, VOCAB_SIZE

from llm_quant.compat.allocator import keep_freed_memory
from llm_quant.data import TrainLoader, load_tokenizer, open_corpus
from llm_quant.precision.formats.dtypes import is_native
from llm_quant.precision.layers.emulated_16_bit import EmulatedMatmuls

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Peer = tuple[torch.optim.Optimizer, Callable[[torch.Tensor], torch.Tensor]]


def transformers_gpt2(dropout: float, compiled: bool, int8: bool) -> Peer:
    from transformers import GPT2Config, GPT2LMHeadModel

    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = GPT2Config(vocab_size=VOCAB_SIZE, n_positions=SEQ_LENGTH, use_cache=False, **drops)
    if compiled and dropout and DEVICE == "cpu":
        let_attention_dropout_compile(config)
    model = GPT2LMHeadModel(config).to(DEVICE)
    if int8:
        quantize_with_torchao(model.transformer.h)
    if compiled:
        model.compile()

    def loss(ids: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16):
            return model(ids, labels=ids).loss

    return torch.optim.AdamW(model.parameters(), 1.5e-4, fused=True), loss


def let_attention_dropout_compile(config: Any) -> None:
    """Work around torch 2.5, which cannot compile transformers' attention dropout for a CPU."""
    from torch._inductor.codegen.cpp import CppVecOverrides

    config._attn_implementation = "eager"  # fusing SDPA's fp32 fallback fails an assertion
    torch._inductor.config.fallback_random = True
    # The softmax's backward pass calls an `fmadd` that does not exist for pairs of vectors.
    CppVecOverrides.fma = staticmethod(lambda x, y, z: f"{x} * {y} + {z}")


def quantize_with_torchao(blocks: nn.Module) -> None:
    """Apply torchao's int8 training. It silently skips GPT-2's `Conv1D`, so those become `nn.Linear`."""
    from torchao import quantize_
    from torchao.prototype.quantized_training import Int8MixedPrecisionTrainingConfig
    from transformers.pytorch_utils import Conv1D

    for name, module in list(blocks.named_modules()):
        if isinstance(module, Conv1D):
            linear = nn.Linear(*module.weight.shape, device=DEVICE)
            linear.load_state_dict({"weight": module.weight.T, "bias": module.bias})
            blocks.set_submodule(name, linear)
    quantize_(blocks, Int8MixedPrecisionTrainingConfig(module_swap=True))


def titans_gpt2(dropout: float) -> Peer:
    from llm_quant import launch

    launch()
    from titans.loss.lm_loss import GPTLMLoss
    from titans.model.gpt import gpt2_small

    drops = dict.fromkeys(("dropout", "embedding_dropout", "attention_dropout"), dropout)
    model, criterion = gpt2_small(max_position_embeddings=SEQ_LENGTH, **drops).to(DEVICE), GPTLMLoss()
    optimizer = torch.optim.Adam(model.parameters(), 1.5e-4, weight_decay=0.01)
    return optimizer, lambda ids: criterion(model(ids), ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("--dropout", type=float, required=True)
    arguments = parser.parse_args()
    words = arguments.peer.split()
    if "titans" in words:
        optimizer, loss_of = titans_gpt2(arguments.dropout)
    else:
        optimizer, loss_of = transformers_gpt2(arguments.dropout, "compiled" in words, "int8" in words)
    # Without bf16 instructions, PyTorch's own fallback takes minutes a step. The peer gets our emulation.
    native = "fp32" in words or is_native(torch.bfloat16, DEVICE)
    emulation: Any = contextlib.nullcontext if native else EmulatedMatmuls
    tokens = open_corpus(None, load_tokenizer("bytes")).train
    alone = dict(accumulation=1, rank=0, world_size=1, seed=0, vocab_size=VOCAB_SIZE)
    loader = TrainLoader(tokens, seq_length=SEQ_LENGTH, batch_size=BATCH_SIZE, **alone)
    for ids, _ in itertools.chain.from_iterable(itertools.repeat(loader)):
        if wait_for_turn(native) == KEEP_MEMORY:
            keep_freed_memory(torch.device(DEVICE))
            Path("/proc/self/clear_refs").write_text("5")  # the peak resident set starts anew
        with emulation():
            loss = loss_of(ids.to(DEVICE))
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert loss.isfinite()


if __name__ == "__main__":
    main()
