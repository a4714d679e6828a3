DATA = {"corpus": 0.5, "corpus/stories.txt": 0.5}
TOKENIZER = "source"
BATCH_SIZE = 4
SEQ_LENGTH = 16
MAX_STEPS = 6
LR_DECAY = "constant"
model = dict(type="QuantGPT", hidden_size=8, depth=1, num_heads=1, vocab_size=8, max_position_embeddings=16)
model |= dict(dropout=0.0, embedding_dropout=0.0, attention_dropout=0.0)
