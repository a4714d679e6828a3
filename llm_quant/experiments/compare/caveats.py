"""All that a reader should know before trusting the table, in sentences."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llm_quant.experiments.compare.results import FEWEST_VALIDATED_TOKENS, Result, is_barely_validated
from llm_quant.experiments.compare.runs import UNKNOWN, VALIDATION, visible
from llm_quant.experiments.compare.variants import describe_history, grouped
from llm_quant.runs.identity import HISTORY

_NAMED = 8
_UNSTEADY = 1.5  # the fastest seed's speed over the slowest's
_NAMES = {
    "step": "The step",
    "tflops": "TFLOP/s",
    "mfu": "MFU",
    "tokens_per_sec": "Tokens/s",
    "samples_per_sec": "Samples/s",
    "peak_memory_bytes": "Peak memory",
}
_FIGURES = {"tokens_per_sec": "speed", "peak_memory_bytes": "peak memory"}


def some(names: Iterable[str]) -> str:
    """Labels may hold commas, so semicolons part them."""
    names = list(names)
    if len(names) > _NAMED:
        names[_NAMED:] = [f"and {len(names) - _NAMED:,} more"]
    return "; ".join(names)


def labels(results: Iterable[Result]) -> str:
    return some(result.label for result in results)


def find_caveats(results: list[Result], baseline: Result) -> list[str]:
    ours = [result for result in results if not result.variant.origin]
    caveats = [*_of_imports(results), *_of_runs(ours)]
    if not baseline.variant.origin:
        caveats += [
            *_of_pairs(ours, baseline),
            *_of_conditions(ours, baseline),
            *_of_evidence(ours),
            *_of_hardware(ours, baseline),
            *_of_speeds(ours),
        ]
    return caveats


def _of_imports(results: list[Result]) -> Iterator[str]:
    imported = [(result, result.variant.origin) for result in results if result.variant.origin]
    if imported:
        named = some(f"{result.label} ({origin.tool})" for result, origin in imported)
        yield f"Imported from a log, which gives no seed, data or hardware, so not ranked: {named}."
    notes = [(result, *note) for result, origin in imported for note in origin.definitions.items()]
    for (metric, definition), group in grouped(notes, lambda each: each[1:]).items():
        yield f"{_NAMES.get(metric, metric)} is {definition}: {labels(each[0] for each in group)}."


def _of_runs(results: list[Result]) -> Iterator[str]:
    runs = [(result.label, run) for result in results for run in result.variant.runs]
    odd = [(label, run) for label, run in runs if run.val_loss is None or run.problem]
    for (state, problem), group in grouped(odd, lambda each: (each[1].state, each[1].problem)).items():
        named = some(
            label
            + (f" seed {run.seed}" if run.seed is not None else "")
            + (f" at step {run.steps:,.0f}" if run.steps and state != "finished" else "")
            for label, run in group
        )
        effect = "so left out of the losses"
        if state == "diverged":
            effect = "so the variant has no mean loss"
        elif group[0][1].val_loss is not None:
            effect = "so the variant is not recommended"
        yield f"{state.capitalize()}{f' ({problem})' if problem else ''}, {effect}: {named}."
    if repeats := [run for result in results for run in result.variant.repeats]:
        named = some(f"{visible(run.path)} ({run.state})" for run in repeats)
        yield f"Not counted, since another run has the same settings and seed: {named}."


def _of_pairs(results: list[Result], baseline: Result) -> Iterator[str]:
    if not baseline.variant.losses:
        yield "The baseline has no result, so there are no gaps."
        return
    if baseline.variant.diverged:
        yield "The baseline diverged in some seeds. The gaps are over its other seeds, which flatters it."
    seeds = baseline.variant.losses.keys()
    if unpaired := [each for each in results if each.val_loss and each.variant.losses.keys() - seeds]:
        yield f"Seeds without a baseline result are in the mean but not in the gap: {labels(unpaired)}."


def _of_conditions(results: list[Result], baseline: Result) -> Iterator[str]:
    def unlike(what: str, key: Callable[[Result], Any]) -> Iterable[tuple[Any, list[Result]]]:
        return grouped((result for result in results if what in result.unlike), key).items()

    def tokens(result: Result) -> str:
        count = result.variant.example.tokens
        return UNKNOWN if count is None else f"{count:,.0f}"

    for data, group in unlike("data", lambda each: each.variant.example.data):
        theirs = baseline.variant.example.data
        other = f"against {theirs}" if data != theirs else "with other content, VAL_DATA, SPLIT or DATA_RULES"
        what = f"{data}, {other}"
        yield f"Other data than the baseline's ({what}), so the losses cannot be compared: {labels(group)}."
    for count, group in unlike("tokens", tokens):
        yield (
            f"Trained on {count} tokens and the baseline on {tokens(baseline)}, "
            f"so not recommended: {labels(group)}."
        )
    for windows, group in unlike("validation", lambda each: each.variant.settings[VALIDATION]):
        yield (
            f"Validated on {windows or UNKNOWN} and the baseline on "
            f"{baseline.variant.settings[VALIDATION] or UNKNOWN}, "
            f"so the losses cannot be compared. Match them with EVAL_BATCHES: {labels(group)}."
        )
    for history, group in unlike("history", _history):
        yield (
            f"Another history ({history}) than the baseline's ({_history(baseline)}), so the losses cannot "
            f"be compared. Train both from the first step under their final settings: {labels(group)}."
        )
    if group := [result for result in results if "start" in result.unlike]:
        yield (
            "Not shown to start from the baseline's weights (INIT_FROM, by content), so the losses cannot be "
            f"compared: {labels(group)}."
        )


def _history(result: Result) -> str:
    return visible(describe_history(result.variant.settings[HISTORY]))


def _of_evidence(results: list[Result]) -> Iterator[str]:
    measured = [each for each in results if each.val_loss is not None]
    barely = [each for each in measured if is_barely_validated(each.variant)]
    for count, group in grouped(barely, lambda each: each.variant.example.validated_tokens).items():
        yield (
            f"Validated on {count:,} tokens, and a verdict takes {FEWEST_VALIDATED_TOKENS:,}. "
            f"Set VAL_DATA, or raise EVAL_BATCHES or SPLIT's second share: {labels(group)}."
        )
    if group := [each for each in measured if not each.variant.example.is_start_known]:
        yield (
            "Trained by llm-quant 0.1.0, which stored only the name of INIT_FROM. "
            f"The gaps hold only if those weights stayed the same: {labels(group)}."
        )


def _of_hardware(results: list[Result], baseline: Result) -> Iterator[str]:
    measured = [result for result in results if result.val_loss is not None]
    elsewhere = [each for each in measured if each.hardware not in (baseline.hardware, UNKNOWN)]
    for hardware, group in grouped(elsewhere, lambda each: each.hardware).items():
        yield (
            f"Other hardware ({hardware}) than the baseline's ({baseline.hardware}), "
            f"so not ranked by speed or memory: {labels(group)}."
        )
    mixed = [
        each
        for each in measured
        if any(run.hardware != each.hardware for run in each.variant.runs if run.val_loss is not None)
    ]
    for hardware, group in grouped(mixed, lambda each: each.hardware).items():
        yield f"Seeds ran on different hardware, and the costs are of those on {hardware}: {labels(group)}."
    lacking = {
        "hardware": [each for each in measured if each.hardware == UNKNOWN],
        "note of whether it ran natively": [each for each in measured if each.native is None],
        **{what: [each for each in measured if not each.costs[cost]] for cost, what in _FIGURES.items()},
    }
    for what, group in lacking.items():
        if group:
            yield f"No {what} on record, so left out of the rankings that need it: {labels(group)}."


def _of_speeds(results: list[Result]) -> Iterator[str]:
    timed = [each for each in results if each.val_loss is not None and each.costs["tokens_per_sec"]]
    speeds = {each.label: each.costs["tokens_per_sec"] for each in timed if each.native}
    spreads = {label: max(rates) / min(rates) for label, rates in speeds.items()}
    unsteady = [f"{label} ({spread:.1f} ×)" for label, spread in spreads.items() if spread > _UNSTEADY]
    if unsteady and len(speeds) > 1:
        yield f"Speed varies between seeds, as on a busy machine, so doubt the ranking: {some(unsteady)}."
    if held_back := [each for each in timed if each.native is False and each.native_recipe]:
        yield (
            "Only the dtype is emulated, and the recipe's matmuls are native. For a speed that is ranked, "
            f"set model.dtype to a native one, such as fp32: {labels(held_back)}."
        )
