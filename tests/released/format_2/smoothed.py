import torch.nn.functional as F

from .config import *

SMOOTHING = 0.1


def loss(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=SMOOTHING)
