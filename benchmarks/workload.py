"""The constants that speed.py shares with the processes that it starts."""

BATCH_SIZE, SEQ_LENGTH, VOCAB_SIZE = 4, 256, 50304
PEERS = ("transformers bf16", "transformers bf16 compiled", "torchao int8 compiled", "titans fp32")
KEEP_MEMORY = "keep freed memory"  # tells a peer to take our allocator setting
