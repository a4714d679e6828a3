"""compressed-tensors, the folder of quantized weights that vLLM and transformers load."""

from llm_quant.serving.compressed_tensors.reader import read
from llm_quant.serving.compressed_tensors.writer import file_size, refusal, write

__all__ = ["file_size", "read", "refusal", "write"]
