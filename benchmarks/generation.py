"""Time `generate` against transformers' own, greedily and in fp32.

    python -m benchmarks.generation openai-community/gpt2 HuggingFaceTB/SmolLM2-135M-Instruct

The two take turns in one process. On a CPU the clock is the process's CPU time.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.inference.generate import generate
from llm_quant.inference.load import load_model

PROMPT = "The history of the printing press begins in the fifteenth century, when"


def compare(name: str, tokens: int, rounds: int) -> str:
    source = open_pretrained(name)
    model, tokenizer = load_model(source), source.tokenizer()
    device = model.head.weight.device
    reference = AutoModelForCausalLM.from_pretrained(name).to(device, torch.float32)
    ids = torch.tensor([tokenizer.start_ids + tokenizer.encode(PROMPT)], device=device)
    clock = time.process_time if device.type == "cpu" else time.perf_counter

    def ours() -> str:
        return generate(model, tokenizer, PROMPT, window=source.window, max_tokens=tokens, temperature=0)

    def theirs() -> str:
        options = dict(attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=tokenizer.eos_id)
        new = reference.generate(ids, max_new_tokens=tokens, **options)[0, ids.shape[1] :].tolist()
        return tokenizer.decode(each for each in new if each not in tokenizer.stop_ids)

    def seconds(sample: Callable[[], str]) -> float:
        began = clock()
        sample()
        return clock() - began

    if ours() != theirs():
        raise SystemExit(f"{name}: the texts differ, so their times cannot be compared.")
    times = [(seconds(ours), seconds(theirs)) for _ in range(rounds)]
    ratios = [own / other for own, other in times]
    own, other = map(statistics.median, zip(*times, strict=True))
    return (
        f"{name} ({type(model).__name__}): {own:.2f} s against {other:.2f} s, a ratio of "
        f"{statistics.median(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", help="folders or hub names")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for name in arguments.models:
        print(compare(name, arguments.tokens, arguments.rounds), flush=True)


if __name__ == "__main__":
    main()
