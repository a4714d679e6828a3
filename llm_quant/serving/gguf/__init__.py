"""GGUF, the file that llama.cpp serves.

`architectures` names the tensors and settings, `blocks` lays out the codes, and `vocabulary` holds the
tokenizer. `writer` and `reader` join the three, and `container` parses a file. `foreign` reads the settings
of a file that another tool wrote, and `key_biases` spares llama.cpp's fp16 attention.
"""

from llm_quant.serving.gguf.reader import read
from llm_quant.serving.gguf.writer import file_size, refusal, write

__all__ = ["file_size", "read", "refusal", "write"]
