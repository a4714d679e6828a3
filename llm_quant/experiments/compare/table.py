"""A comparison as rows and sentences. Every output shows these, each escaped in its own way."""

from typing import Any

from llm_quant.experiments.compare.caveats import labels
from llm_quant.experiments.compare.comparison import Comparison
from llm_quant.experiments.compare.results import UNDECIDED, Result, memory_measure
from llm_quant.experiments.compare.runs import COSTS, MEMORY, MODEL_MEMORY, SPEED, TRAFFIC, UNKNOWN

ABSENT = "–"
TEXT_COLUMNS = ("variant", "verdict", "kernels")
COST_COLUMNS = (
    "s/step",
    "samples/s",
    "tokens/s",
    "TFLOP/s",
    "MFU",
    "model memory",
    "peak memory",
    "bytes/param",
    "sent/step",
    "kernels",
)
_BESIDE_LOGS = ("last loss", "s/step", "samples/s")  # many logs have no validation loss and no tokens/s
_TONES = {"better": "good", "worse": "poor", "diverged": "bad"}
_KERNELS = {True: "native", False: "emulated", None: UNKNOWN}


def figures(result: Result) -> dict[str, Any]:
    """One row for programs: numbers in full, and None for what was not measured."""
    variant, gap, origin = result.variant, result.gap, result.variant.origin
    unlike = (*result.unlike, "hardware") if result.is_elsewhere else result.unlike
    scope = "per device" if origin and origin.per_device else "whole job"
    return {
        "variant": result.label,
        "precision": variant.example.precision,
        "seeds": len(variant.runs),
        "finished": len(variant.losses),
        "diverged": variant.diverged,
        "val_loss": result.val_loss,
        "val_loss_sd": result.val_loss_sd,
        "pairs": gap.pairs if gap else None,
        "gap": gap.mean if gap else None,
        "gap_low": gap.low if gap else None,
        "gap_high": gap.high if gap else None,
        "verdict": result.verdict,
        "within_tolerance": result.is_within,
        **{name: result.cost(name) for name in COSTS},
        "bytes_per_param": result.bytes_per_param,
        "native": result.native,
        "host_bound": result.host_bound,
        "hardware": result.hardware,
        "differs_in": " ".join(unlike) or None,
        "last_loss": result.last_loss,
        "imported_from": origin.tool if origin else None,
        "tflops_definition": origin.definitions.get("tflops") if origin else None,
        "tokens_per_sec_scope": scope if origin and result.costs[SPEED] else None,
    }


def cells(comparison: Comparison) -> list[dict[str, str]]:
    """The rows for people, by column heading."""
    rows = [_cells(result, comparison) for result in comparison.results]
    hidden = [] if any(result.variant.origin for result in comparison.results) else list(_BESIDE_LOGS)
    if not comparison.has_traffic:
        hidden.append("sent/step")
    return [{column: text for column, text in row.items() if column not in hidden} for row in rows]


def _cells(result: Result, comparison: Comparison) -> dict[str, str]:
    row, origin = figures(result), result.variant.origin

    def show(key: str, template: str) -> str:
        mark = "*" if origin and key in origin.definitions else ""
        return ABSENT if row[key] is None else template.format(row[key]) + mark

    def speed(key: str, template: str) -> str:
        return show(key, template if result.has_own_speed or origin else f"({template})")

    def rate(key: str) -> str:
        return speed(key, "{:,.0f}" if (row[key] or 0) >= 99.5 else "{:#.3g}")

    seeds = f"{row['finished']} of {row['seeds']}" if row["finished"] < row["seeds"] else str(row["seeds"])
    spread = "" if row["val_loss_sd"] is None else show("val_loss_sd", " ± {:.4f}")
    interval = ABSENT if row["gap_low"] is None else f"{row['gap_low']:+.4f} to {row['gap_high']:+.4f}"
    return {
        "variant": result.label,
        "seeds": ABSENT if origin else seeds,
        "last loss": show("last_loss", "{:.4f}"),
        "val. loss": show("val_loss", "{:.4f}") + spread,
        "gap": show("gap", "{:+.4f}"),
        f"{level(comparison)} interval": interval,
        "verdict": result.verdict,
        "s/step": rate("step_time_s"),
        "samples/s": rate("samples_per_sec"),
        "tokens/s": speed(SPEED, "{:,.0f}/device" if origin and origin.per_device else "{:,.0f}"),
        "TFLOP/s": rate("tflops"),
        "MFU": speed("mfu", "{:.1f}%"),
        "model memory": show(MODEL_MEMORY, _size(row[MODEL_MEMORY] or 0)),
        "peak memory": show(MEMORY, _size(row[MEMORY] or 0)),
        "bytes/param": show("bytes_per_param", "{:.1f}"),
        "sent/step": show(TRAFFIC, _size(row[TRAFFIC] or 0)),
        "kernels": _KERNELS[result.native],
    }


def tone(verdict: str) -> str:
    """good, poor, bad or nothing: the colour to show it in."""
    return next((tone for start, tone in _TONES.items() if verdict.startswith(start)), "")


def level(comparison: Comparison) -> str:
    return f"{100 * comparison.confidence:g}%"


def _size(count: float) -> str:
    if count >= 2**30:
        return f"{count / 2**30:,.2f} GiB"
    if count < 2**20 / 100:
        return f"{count / 2**10:.3g} KiB"
    return f"{count / 2**20:,.0f} MiB" if count >= 99.5 * 2**20 else f"{count / 2**20:.3g} MiB"


def legend(comparison: Comparison) -> list[str]:
    """How to read the table."""
    results = comparison.results
    lines = [
        "Loss is in nats per token: mean ± standard deviation over seeds. "
        f"The gap is to {comparison.baseline.label}, seed by seed."
    ]
    if any(each.costs[MODEL_MEMORY] for each in results):
        lines.append(
            "Model memory is weights, gradients, optimizer state and saved activations, on one rank."
        )
    if comparison.has_traffic:
        lines.append("Sent/step is what the busiest rank sends to the others in a step.")
    if any(each.verdict == UNDECIDED for each in results):
        lines.append(f"Undecided: the interval holds 0, but reaches beyond ±{comparison.tolerance:g}.")
    causes = {
        "emulated": any(each.native is False and each.costs[SPEED] for each in results),
        "bound by the host": any(each.host_bound for each in results),
    }
    if cause := " or ".join(name for name, applies in causes.items() if applies):
        lines.append(f"A speed in parentheses is {cause}: it is not the format's, and is not ranked.")
    if any(each.variant.origin and each.variant.origin.definitions for each in results):
        lines.append("A figure with * is by another tool's definition, which a warning gives.")
    if any(each.costs["mfu"] and not each.variant.origin for each in results):
        lines.append("Each variant's MFU is against a peak of its own, so it does not rank them.")
    if any(each.costs[SPEED] and not each.costs["mfu"] and not each.variant.origin for each in results):
        lines.append("MFU is absent where the device's peak is unknown.")
    return lines


def advice(comparison: Comparison) -> list[str]:
    """The recommendation, and what stands in the way of a better one."""
    chosen, within = comparison.recommendation, f"within {comparison.tolerance:g} nats of the baseline"
    if not chosen.within:
        lines = [f"No variant is shown to be {within}, so none is recommended."]
    else:
        lines = [f"Fastest {within}: {_fastest(comparison)}", f"Smallest {within}: {_smallest(comparison)}"]
    if chosen.within and comparison.has_traffic:
        lines.append(f"Least traffic {within}: {_quietest(comparison)}")
    if chosen.undecided:
        lines.append(f"More seeds are needed to tell whether these are {within}: {labels(chosen.undecided)}.")
    return lines


def _fastest(comparison: Comparison) -> str:
    best, ties = comparison.recommendation.fastest, comparison.recommendation.as_fast
    if best is None:
        return "none, since no such variant has a speed that can be ranked on the baseline's hardware."
    ratio = _ratio(best, comparison.baseline, SPEED) if comparison.baseline.has_own_speed else ""
    tied = f" As fast, within the spread of seeds: {labels(ties)}." if ties else ""
    return f"{best.label}. It runs at {best.cost(SPEED):,.0f} tokens/s{ratio}.{tied}"


def _smallest(comparison: Comparison) -> str:
    best, ties = comparison.recommendation.smallest, comparison.recommendation.as_small
    if best is None:
        return "none, since no such variant has a peak memory on the baseline's hardware."
    measure = memory_measure(comparison.results)
    amount = _size(best.cost(measure) or 0) + _ratio(best, comparison.baseline, measure)
    takes = "It peaks at" if measure == MEMORY else "Its model memory is"
    state = f", with {best.bytes_per_param:.1f} bytes per parameter" if best.bytes_per_param else ""
    emulated = " It is emulated here." if best.native is False else ""
    tied = f" About as small: {labels(ties)}." if ties else ""
    return f"{best.label}. {takes} {amount}{state}.{emulated}{tied}"


def _quietest(comparison: Comparison) -> str:
    if not (sending := [each for each in comparison.recommendation.within if each.costs[TRAFFIC]]):
        return "none, since each such variant is one process."
    best = min(sending, key=lambda each: each.cost(TRAFFIC) or 0)
    amount = _size(best.cost(TRAFFIC) or 0)
    return f"{best.label}. A rank sends {amount} a step{_ratio(best, comparison.baseline, TRAFFIC)}."


def _ratio(result: Result, baseline: Result, cost: str) -> str:
    ours, theirs = result.cost(cost), baseline.cost(cost)
    return f" ({ours / theirs:.2f} × the baseline's)" if ours and theirs and result is not baseline else ""
