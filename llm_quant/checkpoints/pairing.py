"""Whether a model can stand beside another, as its teacher or its reference."""

import json
import logging
import re

from llm_quant.checkpoints.source import Pretrained
from llm_quant.data import Tokenizer
from llm_quant.errors import InputError
from llm_quant.models.protocol import Spec

logger = logging.getLogger(__name__)

_NOT_PREDICTING = re.compile(r".*(dropout|pdrop|_token_id).*|initializer_range|summary_.*")


def predicting_settings(spec: Spec) -> str:
    """Return the settings under which the same weights would predict otherwise, such as the rotary base."""
    arguments = spec.inherited_arguments()
    settings = {"num_heads": spec.num_heads, **arguments.get("config", arguments)}
    kept = {key: value for key, value in settings.items() if not _NOT_PREDICTING.fullmatch(key)}
    return json.dumps(kept, sort_keys=True)


def check_predicts(source: Pretrained, tokenizer: Tokenizer, window: int, window_key: str) -> None:
    """Refuse a model that cannot predict windows of `tokenizer`'s ids. It may know further tokens."""
    if source.tokenizer_source is not None or source.own_tokenizer is not None:
        theirs = source.tokenizer()
        known = theirs.vocabulary
        if unknown := sum(known.get(token) != index for token, index in tokenizer.vocabulary.items()):
            raise InputError(
                f"it has another tokenizer: {unknown:,} of the {tokenizer.vocab_size:,} ids of "
                f"{tokenizer.name} mean other tokens in {theirs.name}, or none. Both models need the same."
            )
    elif source.spec.vocab_size < tokenizer.vocab_size:
        raise InputError(
            f"it has {source.spec.vocab_size:,} token ids, and the tokenizer {tokenizer.name} has "
            f"{tokenizer.vocab_size:,}. Both models need the same tokenizer."
        )
    else:
        logger.warning(f"{source.name} holds no tokenizer, so it is taken to share {tokenizer.name}.")
    if window > (positions := source.spec.max_position_embeddings):
        raise InputError(
            f"it has only {positions:,} positions, not {window:,}. Set {window_key} to at most that."
        )
