"""How a setting is added without breaking the runs and sweeps that were stored before it existed.

They lack the setting, but behaved as one of its values does. Add a line with that value to `DEFAULTS`, and
never change it. Resuming, `sweep` and `compare` then treat an absent setting and that value alike.
"""

from typing import Any

# As JSON values. A dotted name also reaches into a dict, as in "layout.parallel.zero".
DEFAULTS: dict[str, Any] = {
    "DECAY_VECTORS": True,
    "the frozen parameters": [],
    "quantization_schedule": {},
    "schedule.switches": [],
    "schedule.decay_steps": 0,
    "BRANCH_FROM": None,
    "optimizer.four_bit": False,
    "optimizer.revision": 1,
    "SAVED_ACTIVATIONS.revision": 1,
    "COMPILE.revision": 1,
    "earlier hooks": [],
    "SAVED_ACTIVATIONS": None,
    "STEP_IN_BACKWARD": False,
    "layout.communication": {},
    "tf32": False,
    "deterministic": False,
}


def without_defaults(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Leaving defaults out compares as filling them in does, and also keeps a stored hash valid."""
    return {
        key: without_defaults(value, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in settings.items()
        if (prefix + key, value) not in DEFAULTS.items()
    }
