"""transformers' Trainer with everything large in 8 bits, and its speed and peak memory sent to W&B.

Start it with `python` or `torchrun`, on a CPU or on GPUs. See docs/own-scripts.md.
"""

import torch
from own_model import load_dataset, small_llama
from transformers import Trainer, TrainingArguments, set_seed

from llm_quant.precision import Adam, apply_quantization, pack_activations, store_weights
from logging_hooks import TransformersCallback, WandBHook


def main() -> None:
    set_seed(0)
    model = small_llama()

    store_weights(model, "int8")
    apply_quantization(model, dict(decoder="int8"))
    pack_activations(model, "int8")
    optimizer = Adam(model.parameters(), lr=3e-3, eight_bit=True)

    arguments = TrainingArguments(
        "runs/transformers_trainer",
        num_train_epochs=1,
        per_device_train_batch_size=16,
        logging_steps=10,
        report_to="none",
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=[dict(input_ids=inputs, labels=inputs) for inputs, _ in load_dataset()],
        optimizers=(optimizer, None),
        callbacks=[TransformersCallback([WandBHook(config=arguments.to_dict())])],
    )
    trainer.train()


if __name__ == "__main__":
    main()
