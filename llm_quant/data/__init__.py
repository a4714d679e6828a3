"""From a user's files to batches of token ids: read, tokenize once, sample.

`files` finds a corpus's files, `readers` gets their documents, and `tokens` makes and stores the ids.
`convert` joins the three, `corpus` splits the result, `leaks` finds validation text in the training text,
`loaders` cuts the splits into batches, and `blend` mixes several corpora. `chats` reads, renders and packs
conversations.

Internal: `__all__` is for the other packages here.
"""

from llm_quant.data.blend import Blend
from llm_quant.data.chats.template import ChatTemplate
from llm_quant.data.convert import prepare
from llm_quant.data.corpus import Corpus, check_files, open_corpus, read_tokens
from llm_quant.data.loaders import IGNORE_INDEX, TrainLoader, ValidationLoader, ids_of
from llm_quant.data.rules import RULES
from llm_quant.data.tokens.load import GPT2_TOKENIZER, load_tokenizer
from llm_quant.data.tokens.marked import Chats
from llm_quant.data.tokens.tokenizer import Tokenizer
from llm_quant.data.tokens.view import Tokens

__all__ = [
    "GPT2_TOKENIZER",
    "IGNORE_INDEX",
    "RULES",
    "Blend",
    "ChatTemplate",
    "Chats",
    "Corpus",
    "Tokenizer",
    "Tokens",
    "TrainLoader",
    "ValidationLoader",
    "check_files",
    "ids_of",
    "load_tokenizer",
    "open_corpus",
    "prepare",
    "read_tokens",
]
