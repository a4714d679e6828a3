"""A plain PyTorch loop on a transformers model, in little memory: everything large is kept in 8 bits.

Start it with `python`, on a CPU or a GPU. See docs/own-scripts.md.
"""

import torch
from own_model import load_dataset, small_llama
from torch.utils.data import DataLoader

from llm_quant.precision import Adam, apply_quantization, pack_activations, store_weights


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = small_llama().to(device)

    store_weights(model, "int8")
    apply_quantization(model, dict(decoder="int8"))
    pack_activations(model, "int8")
    optimizer = Adam(model.parameters(), lr=3e-3, eight_bit=True)

    for step, (inputs, _) in enumerate(DataLoader(load_dataset(), batch_size=16, shuffle=True), 1):
        inputs = inputs.to(device)
        loss = model(inputs, labels=inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step}  loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
