import os
import signal

from colossalai.trainer.hooks import BaseHook

DATA = "corpus"
TOKENIZER = "bytes"
BATCH_SIZE = 4
SEQ_LENGTH = 16
MAX_STEPS = 8
WARMUP_STEPS = 1
EVAL_STEPS = 3
KEEP_CHECKPOINTS = 1
LEARNING_RATE = 1e-2
model = dict(
    type="QuantGPT",
    hidden_size=8,
    depth=1,
    num_heads=2,
    vocab_size=256,
    max_position_embeddings=16,
    dropout=0.0,
    embedding_dropout=0.0,
    attention_dropout=0.0,
)


class Stop(BaseHook):
    def before_train_iter(self, trainer):
        if str(trainer.cur_step + 1) == os.environ.get("STOP_AT"):
            os.kill(os.getpid(), signal.SIGTERM)


hooks = [Stop(priority=30)]

# llm-quant snapshot of "config.py"
