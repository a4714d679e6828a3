import torch

from llm_quant.models import QuantGPT
from llm_quant.models.gpt import convert

TINY = dict(vocab_size=50, max_position_embeddings=12, hidden_size=16, num_heads=2, depth=2)
NO_DROPOUT = dict(dropout=0.0, embedding_dropout=0.0, attention_dropout=0.0)
NEOX = dict(rotary_pct=0.25, parallel_residual=True, tie_embeddings=False)


def tiny_gpt(device="cpu", **arguments):
    """The same weights at each call."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = QuantGPT(**{**TINY, **NO_DROPOUT, **arguments})
    model.initialize(0, device)
    return model


def randomized(model):
    """Fresh biases and gains are all alike, and would hide a mix-up."""
    for param in model.parameters():
        param.data.normal_(0, 0.3)
    return model


def name_in(theirs, name, spec):
    """As in their files, but for GPT-NeoX's head, which transformers 5 renames as it loads."""
    is_renamed = name == convert.HEAD and hasattr(theirs, "lm_head")
    return "lm_head.weight" if is_renamed else convert.transformers_name(name, spec)


def in_transformers(model):
    import transformers

    spec = model.spec
    config = transformers.AutoConfig.for_model(**convert.spec_to_transformers(spec))
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    theirs.load_state_dict(
        {
            name_in(theirs, name, spec): convert.weight_to_transformers(name, value, spec)
            for name, value in model.state_dict().items()
        }
    )
    return theirs.eval()


def tokens(device="cpu"):
    return torch.randint(TINY["vocab_size"], (3, 10), generator=torch.Generator().manual_seed(0)).to(device)


def all_gradients(model):
    return torch.cat([param.grad.flatten().float() for param in model.parameters()])
