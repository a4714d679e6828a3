"""A run's phases: its stretches of steps under one precision, between the switches of its schedule."""

from llm_quant.runs.metadata import Metadata, Part, Phase


def own_phases(metadata: Metadata) -> list[Phase]:
    """Return the phases that the run trains itself. A branch's begin after its trunk's steps."""
    first = Phase(first_step=1, precision=metadata["precision"], peak_tflops=metadata["peak_tflops"])
    phases = [first, *metadata["later_precision"]]
    start = metadata["branch"]["step"] + 1 if "branch" in metadata else 1
    begun = [phase for phase in phases if phase["first_step"] <= start]
    return [{**begun[-1], "first_step": start}, *phases[len(begun) :]]


def all_phases(metadata: Metadata) -> list[Phase]:
    """Return the phases from step 1, with those of a branch's trunk."""
    return (metadata["branch"]["precision"] if "branch" in metadata else []) + own_phases(metadata)


def phase_names(metadata: Metadata) -> list[str]:
    firsts = [phase["first_step"] for phase in own_phases(metadata)]
    ends = [*firsts[1:], metadata["schedule"]["steps"] + 1]
    return [f"steps {first:,} to {end - 1:,}" for first, end in zip(firsts, ends, strict=True)]


def all_parts(metadata: Metadata) -> list[Part]:
    return [part for phase in own_phases(metadata) for part in phase["precision"]]
