"""Other tools' corpora, through whole runs."""

import datasets
import pytest
import torch

from llm_quant.inference.generate import generate
from llm_quant.models import QuantGPT
from tests.train import TEXT, assert_same_weights, train


@pytest.mark.slow
def test_a_saved_dataset_trains_alike_with_workers_and_a_resume(tmp_path):
    rows = torch.tensor(list(TEXT.read_bytes()[: 16 * 30])).view(30, 16).tolist()
    splits = dict(train=rows[:20], validation=rows[20:])
    saved = {name: datasets.Dataset.from_dict({"input_ids": ids}) for name, ids in splits.items()}
    datasets.DatasetDict(saved).save_to_disk(tmp_path / "data")
    settings = dict(DATA=tmp_path / "data", BATCH_SIZE=4, LR_DECAY="constant", MAX_STEPS=12)
    plain = train(tmp_path / "plain", settings)
    train(tmp_path / "ahead", settings | dict(LOADER_WORKERS=2, MAX_STEPS=3))
    ahead = train(tmp_path / "ahead", settings | dict(LOADER_WORKERS=3))
    assert plain.config["steps_per_epoch"] == 5 and plain.config["data"]["validation_tokens"] == 160
    assert ahead.column("loss") == plain.column("loss")
    assert ahead.summary["val_loss"] == plain.summary["val_loss"]
    assert_same_weights(ahead, plain)


def test_ids_that_only_pad_the_vocabulary_are_never_sampled(as_bytes):
    model = QuantGPT(vocab_size=384, hidden_size=16, depth=1, num_heads=2, max_position_embeddings=8).eval()
    favoured = torch.zeros(384)
    favoured[ord("a")], favoured[256:] = 100, 200
    model.head.register_forward_hook(lambda module, inputs, logits: logits + favoured)
    for temperature in (0, 1):
        assert generate(model, as_bytes, "x", window=8, max_tokens=5, temperature=temperature) == "aaaaa"
