"""What a pick saves in a layer, as a share of the baseline's cost. All of it is estimated, never timed."""

import abc
import functools
import itertools
import re

import torch
from torch import nn

from llm_quant.errors import InputError
from llm_quant.experiments.plan.estimate import Planner
from llm_quant.experiments.plan.target import find_target
from llm_quant.experiments.search.assignment import ALL, Assignment, Pick
from llm_quant.precision.activations.packing import bytes_per_value
from llm_quant.precision.anatomy import as_matrix
from llm_quant.precision.formats.dtypes import dtype_name
from llm_quant.precision.layers.apply import QuantizableLayers, is_linear, weights_met
from llm_quant.precision.recipes.built_in import recipe
from llm_quant.run_setup.check.run import Setup
from logging_hooks.measure.peaks import GPUS_WITH_PEAKS, peak_tflops

EVERY_FORMAT = "B200"  # the GPU to cost for where none is named or present
_SUBSETS = [each for count in (3, 2, 1) for each in itertools.combinations(ALL, count)]
# Attention keeps its own output anyway. Layers that share an input free it only together.
_AFTER_ATTENTION = ("attn.dense", "attention.dense", "o_proj", "out_proj")
_QKV, _GATED = ("q_proj", "k_proj", "v_proj"), ("mlp.gate", "mlp.linear_1", "gate_proj", "up_proj")
_HOPPER = r"\bG?H[12]00\b"


class Costs(abc.ABC):
    measure: str  # as in "0.8 of the baseline's ..."
    method: str

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        model = setup.spec.skeleton()
        found, self._met = QuantizableLayers(model), weights_met(model)
        self.layers: dict[str, nn.Module] = {
            layer.name: module
            for layer, module in found.modules.items()
            if layer.component == "decoder" and is_linear(module) and layer not in found.routers
        }

    @abc.abstractmethod
    def saving(self, layer: str, pick: Pick) -> float: ...

    def of(self, assignment: Assignment) -> float:
        return 1 - sum(self.saving(layer, pick) for layer, pick in assignment.items() if pick)

    def options(self, layer: str, recipes: list[str]) -> list[Pick]:
        picks = (Pick(name, matmuls) for name in recipes for matmuls in _SUBSETS)
        return [pick for pick in picks if self.saving(layer, pick) > 0]

    def most_saved(self, name: str) -> float:
        if recipe(name).straight_through:  # it multiplies and keeps what a plain layer does
            return 0.0
        return sum(max(self.saving(layer, Pick(name)), 0) for layer in self.layers)


class MatmulTime(Costs):
    def __init__(self, setup: Setup, gpu: str | None) -> None:
        super().__init__(setup)
        self._gpu = _with_peaks(gpu)
        self.measure = f"matmul time on {self._gpu}"
        self.method = (
            "Cost is an estimate: each matmul's FLOPs over the GPU's dense peak in its format. It leaves out "
            "quantizing, norms and the optimizer, so a step gains less, and a narrow model's may not at all."
        )
        spec = setup.spec
        head = spec.vocab_size * spec.hidden_size
        self._flops = {name: 2 * self._met[module] for name, module in self.layers.items()}
        self._plain = self._peak_of(spec.decoder_dtype)
        others = spec.flops_per_token(setup.config.seq_length) - 6 * head
        self._total = others / self._plain + 6 * head / self._peak_of(spec.head_dtype)
        if teacher := setup.teacher:  # which no recipe speeds up
            forward = teacher.flops_per_token(setup.config.seq_length)
            self._total += forward / self._peak_of(teacher.spec.decoder_dtype)
        self._gain = functools.cache(lambda name, matmul: 1 / self._plain - 1 / self._peak_in(name, matmul))

    def saving(self, layer: str, pick: Pick) -> float:
        return self._flops[layer] * sum(self._gain(pick.recipe, each) for each in pick.matmuls) / self._total

    def _peak(self, precision: str) -> float:
        return peak_tflops(self._gpu, {precision: 1}) or 0

    def _peak_of(self, dtype: torch.dtype) -> float:
        name = "tf32" if dtype == torch.float32 and self._setup.config.tf32 else dtype_name(dtype)
        return self._peak(name) or self._peak("fp32")

    def _peak_in(self, name: str, matmul: str) -> float:
        """Return the peak rate of a recipe's matmul. A format that the GPU lacks gains nothing."""
        left, right = recipe(name).operands(matmul)
        if left is None or right is None:
            return self._plain
        has_blocks = re.search(_HOPPER, self._gpu.upper()) if left.block_size == 128 else self._peak("fp4")
        if left.block_size is not None and not has_blocks:
            return self._plain
        return self._peak(f"{'int' if left.format.is_integer else 'fp'}{left.format.bits}") or self._plain


def _with_peaks(gpu: str | None) -> str:
    own = [torch.cuda.get_device_name()] if gpu is None and torch.cuda.is_available() else []
    for name in [*own, EVERY_FORMAT] if gpu is None else [gpu, f"{gpu} SXM"]:
        if peak_tflops(name, {"fp32": 1}):
            return name
    raise InputError(
        f"The peak rates of {gpu} are not known. Give --gpu one of {', '.join(GPUS_WITH_PEAKS)}."
    )


class ModelMemory(Costs):
    measure = "model memory"
    method = (
        "Cost is plan's estimate of the state and the saved activations. A recipe on grad_weight keeps its "
        "layer's input packed. The final check measures the memory."
    )

    def __init__(self, setup: Setup, gpu: str | None) -> None:
        super().__init__(setup)
        if setup.config.saved_activations or setup.spec.checkpoint or setup.spec.activation_offload:
            raise InputError(
                "--cost memory: with SAVED_ACTIVATIONS, model.checkpoint or model.activation_offload, no "
                "layer keeps a whole input for a recipe to shrink. Unset that, or search by time."
            )
        planner = Planner(setup, find_target(gpu, None, setup.layout.world_size))
        memory = planner.memory(planner.own)
        tokens = planner.own.micro_batch * setup.config.seq_length / setup.layout.parallel.tensor
        self._tokens, self._total = tokens, memory.state + memory.activations

    def saving(self, layer: str, pick: Pick) -> float:
        built, module = pick.build(), self.layers[layer]
        quantizer = built.operands("grad_weight")[1]
        if quantizer is None or not built.keeps_packed_input or layer.endswith(_AFTER_ATTENTION):
            return 0.0
        gate = f"{layer.rpartition('.')[0]}.gate_proj"
        is_gated = self._setup.spec.footprint.shares_mlp_input or gate in self.layers
        sharing = 3 if layer.endswith(_QKV) else 2 if is_gated and layer.endswith(_GATED) else 1
        freed = module.weight.element_size() / sharing
        inputs = self._met[module] / len(
            as_matrix(module, module.weight)
        )  # of an expert, for an average token
        packed = bytes_per_value(quantizer, max(round(self._tokens), 1))
        return self._tokens * inputs * (freed - packed) / self._total
