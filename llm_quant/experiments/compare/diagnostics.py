"""The report's diagnostics: a table by component, and a map by layer and matmul. All are medians."""

import math
import re
import statistics
from collections import defaultdict
from typing import Any

from llm_quant.experiments.compare.history import Measure
from llm_quant.experiments.compare.results import Result
from llm_quant.experiments.compare.runs import visible
from llm_quant.experiments.compare.table import ABSENT

ROLES = ("weights", "activations", "gradients")
MEASURES = {"snr_db": "SNR, dB", "underflow": "underflow", "saturated": "saturated"}
OPERANDS = {
    "forward": ("activations", "weights"),
    "grad_input": ("gradients", "weights"),
    "grad_weight": ("gradients", "activations"),
}
_POOR_SNR_DB, _MUCH = 10.0, 0.25
_SHADED_DB = (5.0, 40.0)  # from the darkest cell to a white one, so that all maps share one scale


def _medians(result: Result) -> dict[Measure, float]:
    values = defaultdict(list)
    for run in result.variant.runs:
        for key, value in run.history.diagnostics.items():
            values[key].append(value)
    return {key: statistics.median(each) for key, each in values.items()}


def _phase_name(result: Result, phase: int) -> str:
    phases = result.variant.example.phase_names
    return f"{result.label}, {phases[phase]}" if len(phases) > max(1, phase) else result.label


def component_rows(result: Result) -> list[dict[str, Any]]:
    medians = _medians(result)
    names = [*(f"{role}_{measure}" for role in ROLES for measure in MEASURES), "updates_lost"]
    return [
        {
            "variant": _phase_name(result, phase),
            "component": visible(component),
            "cells": [_cell(name, medians.get(Measure(phase, component, "", name))) for name in names],
        }
        for phase, component in sorted({(key.phase, key.place) for key in medians if not key.matmul})
    ]


def _cell(name: str, value: float | None) -> tuple[str, bool]:
    """Return a measurement's text, and whether its value is poor."""
    if value is None:
        return ABSENT, False
    if name.endswith("_snr_db"):
        return "exact" if value == math.inf else f"{value:.1f}", value < _POOR_SNR_DB
    return f"{value:.1%}".replace("-0.0%", "0.0%"), value > _MUCH


def layer_maps(result: Result) -> list[dict[str, Any]]:
    """Return a map for each phase, with a row for each layer and a cell for each of its six operands."""
    medians = _medians(result)
    layers = defaultdict(set)
    for key in medians:
        if key.matmul:
            layers[key.phase].add(key.place)

    def row(phase: int, layer: str) -> list[dict[str, Any]]:
        return [
            _map_cell(
                {each: medians.get(Measure(phase, layer, matmul, f"{role}_{each}")) for each in MEASURES}
            )
            for matmul, roles in OPERANDS.items()
            for role in roles
        ]

    return [
        {
            "title": _phase_name(result, phase),
            "rows": [(visible(layer), row(phase, layer)) for layer in sorted(layers[phase], key=_by_number)],
        }
        for phase in sorted(layers)
    ]


def _by_number(name: str) -> tuple[bool, list[Any]]:
    """Return a sort key that puts the embedding first, and blocks.2 before blocks.10."""
    parts = [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]
    return "embed" not in name, parts


def _map_cell(figures: dict[str, float | None]) -> dict[str, Any]:
    snr = figures["snr_db"]
    if snr is None:
        return {"text": ABSENT, "darkness": 0, "detail": "not quantized"}
    worst, best = _SHADED_DB
    detail = ", ".join(f"{name} {_cell(name, figures[name])[0]}" for name in ("underflow", "saturated"))
    darkness = round(min(1, max(0, (best - snr) / (best - worst))), 2)
    return {"text": _cell("_snr_db", snr)[0], "darkness": darkness, "detail": detail}
