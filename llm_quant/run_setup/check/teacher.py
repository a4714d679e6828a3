"""The model that a run distils from: `TEACHER`."""

import functools
import hashlib
import logging
from dataclasses import dataclass

import torch

from llm_quant.checkpoints.pairing import check_predicts
from llm_quant.checkpoints.pretrained import Pretrained, open_pretrained
from llm_quant.checkpoints.rounding import stored_weights
from llm_quant.config import RunConfig
from llm_quant.data import Tokenizer
from llm_quant.errors import InputError, prefixing
from llm_quant.models.protocol import Spec
from llm_quant.precision.formats.dtypes import dtype_name
from llm_quant.run_setup.check.user_code import has_own_loss

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChosenTeacher:
    source: Pretrained
    spec: Spec  # in the dtype that it runs in

    @property
    def dtype(self) -> str:
        return dtype_name(self.spec.decoder_dtype)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the weights that it predicts with, whichever files hold them."""
        digest = hashlib.sha256()
        for _, value, rounding in stored_weights(self.source, every_recipe=False):
            digest.update((rounding.round(value) if rounding else value).float().contiguous().numpy().data)
        return digest.hexdigest()[:16]

    def flops_per_token(self, seq_length: int) -> int:
        """The FLOPs of its forward pass, which are a third of those of training it."""
        return self.spec.flops_per_token(seq_length) // 3


def choose_teacher(config: RunConfig, student: Spec, tokenizer: Tokenizer) -> ChosenTeacher | None:
    if config.teacher is None:
        if config.teacher_dtype:
            logger.warning("TEACHER_DTYPE is not used: there is no TEACHER.")
        return None
    if has_own_loss(config):
        raise InputError("TEACHER and `loss` both say what to train on. Keep one.")
    if student.cuts_itself:
        raise InputError("TEACHER needs a QuantGPT or a TransformersLM as model.type, and not titans' own.")
    source = open_pretrained(config.teacher, "TEACHER")
    # Not fp16 by default: a teacher that was trained in bf16 may overflow it.
    default = torch.bfloat16 if student.decoder_dtype == torch.bfloat16 else torch.float32
    spec = source.spec.in_dtype(config.teacher_dtype or default)
    with prefixing(f"TEACHER {source.name}"):
        check_predicts(source, tokenizer, config.seq_length, "SEQ_LENGTH")
        spec.check_builds()
    if spec.footprint.holds_logits:
        logger.warning(
            f"TEACHER is a {spec.family}, which adds a bias to its logits, or scales or caps them, so it "
            "holds a whole batch's logits. That takes more memory."
        )
    return ChosenTeacher(source, spec)
