"""The model that a run distils from: `TEACHER`."""

import functools
import hashlib
import logging
from dataclasses import dataclass

import torch

from llm_quant.checkpoints.pairing import check_predicts, predicting_settings
from llm_quant.checkpoints.pretrained import open_pretrained
from llm_quant.checkpoints.rounding import roundings, stored_weights
from llm_quant.checkpoints.source import Pretrained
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
        """A hash of the settings and weights that it predicts with, whichever files hold them."""
        digest = hashlib.sha256(predicting_settings(self.spec).encode())
        for _, value, rounding in stored_weights(self.source, every_recipe=False):
            digest.update((rounding.round(value) if rounding else value).float().contiguous().numpy().data)
        return digest.hexdigest()[:16]

    def exact_head(self) -> torch.Tensor:
        name, stored_as = self.source.spec.skeleton().head_names()
        weight, rounding = self.source.read(stored_as), roundings(self.source).get(name)
        return (rounding.round(weight) if rounding else weight).float()

    @functools.cached_property
    def centres_head(self) -> bool:
        """Whether the head gets a weight of its own, less the mean row, which changes no probability.

        It does where 16 bits would round the weight. In GPT-2's, that row meets inputs in the hundreds.
        """
        if self.spec.head_dtype == torch.float32 or self.spec.footprint.holds_logits:
            return False
        weight = self.exact_head()
        return not weight.to(self.spec.head_dtype).float().equal(weight)

    @property
    def weight_bytes(self) -> int:
        spec = self.spec.untied() if self.centres_head else self.spec
        return spec.params * spec.decoder_dtype.itemsize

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
