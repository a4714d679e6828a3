"""What a comparison comes to, in sentences: the answer, and the recommendations behind it."""

from llm_quant.experiments.compare.caveats import labels, some
from llm_quant.experiments.compare.comparison import Comparison
from llm_quant.experiments.compare.intervals import MOST_ADDED
from llm_quant.experiments.compare.results import TOO_SHORT, Result, memory_measure
from llm_quant.experiments.compare.runs import MEMORY, SPEED, TRAFFIC
from llm_quant.experiments.compare.table import rounded, size
from llm_quant.experiments.compare.trends import FLAT, GROWS, REACH, Trend
from llm_quant.experiments.compare.variants import grouped

_IN_THE_ANSWER = 2  # names in a list that is cut short
_TRENDS_IN_FULL = 4


def answer(comparison: Comparison) -> str:
    """Return one sentence on the loss, and one on time and scale if there is something to say."""
    baseline, others = comparison.baseline, comparison.at_own_scale[1:]
    judged = [each for each in others if each.is_within is not None or each.is_open or each.is_short]
    if not judged or not baseline.variant.losses:
        return f"There is no answer yet: no result can be judged against {baseline.label}."
    names = grouped(
        judged, lambda each: TOO_SHORT if each.is_within is None and each.is_short else each.is_within
    )
    within, beyond, undecided, short = (
        [each.name_with_share for each in names.get(state, ())] for state in (True, False, None, TOO_SHORT)
    )
    near = f"within {comparison.tolerance:g} nats of {baseline.label}"
    parts = [f"{_listed(within, 'is', 'are')} {near}" if within else f"nothing is shown to be {near}"]
    if beyond:
        verdict = "not" if within else "ruled out"
        parts.append(f"{_listed(beyond, 'is', 'are')} {verdict}")
    if undecided:
        parts.append(f"{_listed(undecided, 'needs', 'need')} more seeds")
    if short:
        parts.append(f"{_listed(short, 'was', 'were')} trained too briefly to tell")
    trained = baseline.tokens_per_param
    first = f"At {rounded(trained)} tokens a parameter" if trained else "In these runs"
    text = f"{first}, {'; '.join(parts)}."
    second = "; ".join(filter(None, [_on_time(comparison), _on_scale(comparison)]))
    return f"{text} {second[0].upper()}{second[1:]}." if second else text


def _listed(names: list[str], one: str, several: str) -> str:
    if len(names) > _IN_THE_ANSWER + 1:
        names = [*names[:_IN_THE_ANSWER], f"{len(names) - _IN_THE_ANSWER:,} more"]
    return f"{names[0]} {one}" if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]} {several}"


def _on_time(comparison: Comparison) -> str:
    times = {each.label: time for each in comparison.by_time if (time := comparison.time_to_loss(each))}
    for label, time in times.items():
        if time.high < 1:
            return (
                f"the baseline's loss comes sooner in {label}, in an estimated {time.value:.2f} of the time"
            )
    return "no variant is shown to reach the baseline's loss sooner" if times else ""


def _on_scale(comparison: Comparison) -> str:
    if comparison.has_scales and (diverged := [r.label for r in comparison.results if r.variant.diverged]):
        return _listed(diverged, "diverged", "diverged")
    growing = [each for each in comparison.trends if each.verdict == GROWS and each.at(each.largest).mean > 0]
    by_axis = [
        f"the gap of {_listed([each.name for each in trends], 'grows', 'grows')} with {axis}"
        for axis, trends in grouped(growing, lambda each: each.axis).items()
    ]
    return ", and ".join(by_axis) or (
        "no gap is shown to grow over these scales" if comparison.trends else ""
    )


def advice(comparison: Comparison) -> list[str]:
    """Return the recommendation's lines, and what stands in the way of a better one."""
    chosen, within = comparison.recommendation, f"within {comparison.tolerance:g} nats of the baseline"
    if not chosen.within:
        lines = [f"No variant is shown to be {within}, so none is recommended."]
    else:
        lines = [f"Fastest {within}: {_fastest(comparison)}", f"Smallest {within}: {_smallest(comparison)}"]
    if chosen.within and comparison.has_traffic:
        lines.append(f"Least traffic {within}: {_quietest(comparison)}")
    if len(comparison.by_time) > 1:
        ranked = some(_with_time(each, comparison) for each in comparison.by_time)
        lines.append(f"Soonest to the baseline's loss, by an estimate: {ranked}.")
    if unsettled := [each for each in comparison.results if each.is_open]:
        lines.append(f"More seeds are needed for a verdict: {some(map(_with_seeds, unsettled))}.")
    trends = sorted(comparison.trends, key=lambda each: (each.verdict == FLAT, -abs(each.slope.mean)))
    lines += map(_on_trend, trends[:_TRENDS_IN_FULL])
    for (verdict, axis), rest in grouped(trends[_TRENDS_IN_FULL:], lambda t: (t.verdict, t.axis)).items():
        slopes = some(f"{each.name} ({each.slope.mean:+.4f})" for each in rest)
        verb = "show no trend" if verdict == FLAT else verdict.removesuffix("s")
        lines.append(f"Other gaps that {verb} with {axis}, in nats a doubling: {slopes}.")
    return lines


def _with_time(result: Result, comparison: Comparison) -> str:
    time = comparison.time_to_loss(result)
    return f"{result.label} ({time.value:.2f} ×, {time.low:.2f} to {time.high:.2f})" if time else result.label


def _with_seeds(result: Result) -> str:
    if result.gap is None or result.gap.pairs < 2:
        return f"{result.label} (use at least 3)"
    if result.more_seeds is None:
        return f"{result.label} (over {MOST_ADDED} more, so try another tolerance)"
    return f"{result.label} (about {result.more_seeds} more)"


def _on_trend(trend: Trend) -> str:
    slope, beyond = trend.slope, trend.at(REACH * trend.largest)
    change = f"{slope.mean:+.4f} nats a doubling ({slope.low:+.4f} to {slope.high:+.4f})"
    if trend.verdict == FLAT:
        return f"The gap of {trend.name} shows no trend with {trend.axis}: {change}."
    return (
        f"The gap of {trend.name} {trend.verdict} with {trend.axis}: {change}. Extrapolated to {REACH} times "
        f"the most, it would be {beyond.mean:+.3f} ({beyond.low:+.3f} to {beyond.high:+.3f})."
    )


def _fastest(comparison: Comparison) -> str:
    best, ties = comparison.recommendation.fastest, comparison.recommendation.as_fast
    if best is None:
        return "none, since no such variant has a speed that can be ranked on the baseline's hardware."
    ratio = _ratio(best, comparison.baseline, SPEED) if comparison.baseline.has_own_speed else ""
    tied = f" As fast, within the spread of seeds: {labels(ties)}." if ties else ""
    return f"{best.name_with_share}. It runs at {best.cost(SPEED):,.0f} tokens/s{ratio}.{tied}"


def _smallest(comparison: Comparison) -> str:
    best, ties = comparison.recommendation.smallest, comparison.recommendation.as_small
    if best is None:
        return "none, since no such variant has a peak memory on the baseline's hardware."
    measure = memory_measure(comparison.results)
    amount = size(best.cost(measure) or 0) + _ratio(best, comparison.baseline, measure)
    takes = "It peaks at" if measure == MEMORY else "Its model memory is"
    state = f", with {best.bytes_per_param:.1f} bytes per parameter" if best.bytes_per_param else ""
    emulated = " It is emulated here." if best.native is False else ""
    tied = f" About as small: {labels(ties)}." if ties else ""
    return f"{best.name_with_share}. {takes} {amount}{state}.{emulated}{tied}"


def _quietest(comparison: Comparison) -> str:
    if not (sending := [each for each in comparison.recommendation.within if each.costs[TRAFFIC]]):
        return "none, since each such variant is one process."
    best = min(sending, key=lambda each: each.cost(TRAFFIC) or 0)
    amount = size(best.cost(TRAFFIC) or 0)
    return f"{best.label}. A rank sends {amount} a step{_ratio(best, comparison.baseline, TRAFFIC)}."


def _ratio(result: Result, baseline: Result, cost: str) -> str:
    ours, theirs = result.cost(cost), baseline.cost(cost)
    return f" ({ours / theirs:.2f} × the baseline's)" if ours and theirs and result is not baseline else ""
