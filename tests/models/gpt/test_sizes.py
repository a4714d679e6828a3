import pytest
import torch

from llm_quant import models
from llm_quant.models.choose import choose_model
from llm_quant.models.gpt.convert import spec_from_transformers, spec_to_transformers

KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size")
KEYS += ("vocab_size", "rope_theta", "tie_word_embeddings")
PUBLISHED = {  # each model's count of parameters, and those keys of its config.json
    "135M": (134_515_008, 576, 30, 9, 3, 1536, 49152, 100_000, True),
    "360M": (361_821_120, 960, 32, 15, 5, 2560, 49152, 100_000, True),
    "1B": (1_235_814_400, 2048, 16, 32, 8, 8192, 128256, 500_000, True),
    "3B": (3_212_749_824, 3072, 28, 24, 8, 8192, 128256, 500_000, True),
    "7B": (6_738_415_616, 4096, 32, 32, 32, 11008, 32000, 10_000, False),
    "8B": (8_030_261_248, 4096, 32, 32, 8, 14336, 128256, 500_000, False),
}


@pytest.mark.parametrize("size", PUBLISHED)
def test_a_llama_size_is_the_published_model(size):
    params, *values = PUBLISHED[size]
    with torch.device("meta"):
        model = getattr(models, f"quant_llama_{size}")()
    assert sum(param.numel() for param in model.parameters()) == model.spec.params == params
    assert choose_model(f"quant_llama_{size}", {}, {}).spec == model.spec
    config = {"model_type": "llama", "rms_norm_eps": 1e-5, **dict(zip(KEYS, values, strict=True))}
    config["max_position_embeddings"] = model.spec.max_position_embeddings
    assert spec_to_transformers(model.spec) == spec_to_transformers(spec_from_transformers(config))
