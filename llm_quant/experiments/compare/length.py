"""When a run is too short to show a gap.

Rounding costs a model what it has learned, so a model that knows little more than the frequencies of its
tokens does about as well in 4 bits as in 32. And the errors of gradients and updates take steps to add up.
docs/compare.md has the measurements behind both limits.
"""

import math

FEWEST_TOKENS_PER_PARAM = 1  # from random weights; published gaps are measured at 25 and more
FEWEST_STEPS = 50  # also from trained weights


def steps_for_a_verdict(params: float, tokens_per_step: float, is_pretrained: bool) -> int:
    """Return the fewest steps after which a small gap counts as evidence."""
    if is_pretrained:
        return FEWEST_STEPS
    return max(FEWEST_STEPS, math.ceil(FEWEST_TOKENS_PER_PARAM * params / tokens_per_step))


def why_too_short(needed_steps: int) -> str:
    """Return the rule that asks for so many steps, as a clause."""
    if needed_steps == FEWEST_STEPS:
        return f"a verdict takes {FEWEST_STEPS} steps"
    return (
        f"a verdict takes {FEWEST_TOKENS_PER_PARAM} token a parameter, which is {needed_steps:,} steps "
        "for this model and batch"
    )
