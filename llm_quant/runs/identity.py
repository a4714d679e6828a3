"""When two runs are the same. Settings are added through `defaults`.

A run's *identity* is what no later start may change: model, precision, optimizer, seed and data, each under
the key that a user would set. A folder may go on with another schedule or layout (see `stages`), but those
make another point of a sweep and another variant in a comparison.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from llm_quant.runs.defaults import DEFAULTS, without_defaults
from llm_quant.runs.folder import Metadata, section
from llm_quant.runs.stages import SHAPING_THE_LOSS, differing_in, own_hooks, revisions
from logging_hooks.redaction import REDACTED

Identity = dict[str, Any]

STARTING_WEIGHTS = "the starting weights"  # a digest of those behind INIT_FROM
BRANCH = "BRANCH_FROM"
CODE = "code"  # by setting, a digest of the user's own code in it. Formats 1 and 2 have none
# Among a variant's settings:
HISTORY, EARLIER_HOOKS, CODE_PREFIX = "earlier stages", "earlier hooks", f"{CODE}."


def differences(stored: Identity, now: Identity) -> list[str]:
    """What keeps `now` from continuing the stored run. DATA counts only once `now` has it."""
    stored, now = without_defaults(stored), without_defaults(now)
    # A run with a checkpoint no longer needs its starting weights, which may have moved or changed since.
    ignored = {STARTING_WEIGHTS, CODE} if "DATA" in now else {STARTING_WEIGHTS, CODE, "DATA"}
    if STARTING_WEIGHTS in stored and stored[STARTING_WEIGHTS] == now.get(STARTING_WEIGHTS):
        ignored.add("INIT_FROM")
    keys = [key for key in stored | now if not _agree(stored.get(key), now.get(key)) and key not in ignored]
    changes = [_describe(key, (DEFAULTS | stored).get(key), (DEFAULTS | now).get(key)) for key in keys]
    edited = [key for key in edited_code(stored, now) if key not in keys]
    return changes + [f"the code of {key}, or a value that it reads, differs" for key in edited]


def edited_code(stored: Identity, now: Identity) -> list[str]:
    """Returns the settings whose code is known to have changed."""
    before, current = section(stored, CODE), section(now, CODE)
    return [key for key in before | current if CODE in stored and before.get(key) != current.get(key)]


def _agree(stored: Any, now: Any) -> bool:
    """What was once taken for a secret, and so not stored, agrees with anything."""
    if isinstance(stored, dict) and isinstance(now, dict):
        return stored.keys() == now.keys() and all(_agree(stored[key], now[key]) for key in stored)
    return stored in (now, REDACTED)


def _describe(key: str, before: Any, now: Any) -> str:
    if key == "DATA":
        return "VAL_DATA, DATA or SPLIT gives other tokens"
    if key == "the frozen parameters":
        return f"{key} differ"
    if key == "TOKENIZER" or isinstance(before, dict) or isinstance(now, dict):
        return f"{key} differs"
    before, now = ("not set" if value is None else value for value in (before, now))
    return f"{key} was {before}, and is now {now}"


def has_other_start(stored: Identity, now: Identity) -> bool:
    """Whether the weights behind INIT_FROM are known to have changed since the run began."""
    before, current = stored.get(STARTING_WEIGHTS), now.get(STARTING_WEIGHTS)
    return bool(before and current and before != current)


def signature(settings: dict[str, Any]) -> str:
    """Of an identity and what else sets a sweep's point apart. sweep.json stores it.

    It leaves out the digests, which the point's own folder holds.
    """
    kept = {
        key: each for key, each in without_defaults(settings).items() if key not in (STARTING_WEIGHTS, CODE)
    }
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()[:16]


def variant_settings(metadata: Metadata) -> dict[str, Any]:
    """What the seeds of one variant share."""
    identity = {key: value for key, value in metadata["identity"].items() if key not in ("SEED", CODE)}
    code = {**section(metadata["identity"], CODE), "hooks": metadata.get("hooks_digest")}
    identity["INIT_FROM"] = identity.pop(STARTING_WEIGHTS, identity.get("INIT_FROM"))
    if branch := metadata.get("branch"):  # each seed has a trunk of its own, so what counts is how it trained
        identity[BRANCH] = {key: branch[key] for key in ("step", "before")}
    model, given = section(metadata, "model"), section(metadata, "settings")
    settings = {
        # These leave the loss as it is, so they are no part of the identity, but they change the cost.
        **{f"model.{key}": model.get(key, False) for key in ("checkpoint", "activation_offload")},
        **identity,
        **{f"schedule.{key}": value for key, value in section(metadata, "schedule").items()},
        **{f"layout.{key}": value for key, value in section(metadata, "layout").items()},
        **{key: metadata.get(key.lower(), False) for key in ("COMPILE", "TF32", "DETERMINISTIC")},
        "STEP_IN_BACKWARD": given.get("STEP_IN_BACKWARD") or False,
        "fp16": given.get("fp16"),
        "hooks": own_hooks(given),
        **{CODE_PREFIX + key: digest for key, digest in code.items() if digest},
        **revisions(metadata),
        EARLIER_HOOKS: metadata.get("earlier_hooks", []),
        HISTORY: differing_in(metadata["earlier_stages"], SHAPING_THE_LOSS),
    }
    return without_defaults(settings)


def assume_code(variants: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    """For each run's `variant_settings`, returns the digests to assume if it was stored without any.

    They are those of the runs that are like it in all else, if these have only one version of the code.
    """
    codes = [{key: value for key, value in each.items() if key.startswith(CODE_PREFIX)} for each in variants]
    rests = [
        json.dumps({key: value for key, value in each.items() if key not in code}, sort_keys=True)
        for each, code in zip(variants, codes, strict=True)
    ]
    versions: dict[str, list[dict[str, str]]] = defaultdict(list)
    for rest, code in zip(rests, codes, strict=True):
        if code and code not in versions[rest]:
            versions[rest].append(code)
    return [
        versions[rest][0] if not code and len(versions[rest]) == 1 else {}
        for rest, code in zip(rests, codes, strict=True)
    ]
