import torch

from llm_quant.models import QuantGPT
from llm_quant.models.gpt import convert
from llm_quant.models.gpt.families import HEAD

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
    is_renamed = name == HEAD and hasattr(theirs, "lm_head")
    return "lm_head.weight" if is_renamed else convert.family_of(spec).names_of(name)[0]


def in_transformers(model):
    import transformers

    spec = model.spec
    config, weights = convert.to_transformers(spec, model.state_dict())
    theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    weights[name_in(theirs, HEAD, spec)] = weights.pop(convert.family_of(spec).head)
    theirs.load_state_dict(weights)
    return theirs.eval()


def tokens(device="cpu"):
    return torch.randint(TINY["vocab_size"], (3, 10), generator=torch.Generator().manual_seed(0)).to(device)


def all_gradients(model):
    return torch.cat([param.grad.flatten().float() for param in model.parameters()])
