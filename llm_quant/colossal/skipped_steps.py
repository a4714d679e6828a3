"""Tell the user, while there is still time to act, that steps keep being skipped."""

import logging
from collections import deque

logger = logging.getLogger(__name__)

_WINDOW = 100  # steps
_MANY_BAD = 3
_MANY_ROUTINE = 30  # more than the scale needs to come down from its first value
_QUIET_STEPS = 1000  # between two warnings


class SkippedSteps:
    def __init__(self) -> None:
        self._recent: deque[tuple[bool, bool]] = deque(maxlen=_WINDOW)
        self._quiet_until = 0

    def see(self, step: int, skipped: bool, is_bad: bool, scale_at_floor: float | None) -> None:
        """Record a step, and warn if many were skipped. It `is_bad` if no smaller loss scale would help."""
        self._recent.append((skipped, skipped and is_bad))
        # Only after a step that was taken: an unbroken row of bad ones ends the run with its own message.
        if skipped or step < self._quiet_until:
            return
        count, bad = map(sum, zip(*self._recent, strict=True))
        if bad >= _MANY_BAD and scale_at_floor is not None:
            why = (
                f"they overflow, and the loss scale is at its floor of {scale_at_floor:g}. "
                "Lower the learning rate or fp16.min_scale, or use bf16."
            )
        elif bad >= _MANY_BAD:
            why = (
                "their loss or gradients are not finite. Lower the learning rate, "
                "or use a dtype or a recipe with more range."
            )
        elif count >= _MANY_ROUTINE:
            why = "they overflow at the loss scale. Raise fp16.growth_interval, or use bf16."
        else:
            return
        self._quiet_until = step + _QUIET_STEPS
        logger.warning(
            f"Warning: at step {step:,}, {count} of the last {len(self._recent)} steps were skipped: {why}"
        )
