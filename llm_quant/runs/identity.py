"""When two runs are the same.

A run's *identity* is what no later start may change: model, precision, optimizer, seed and data. A folder may
go on under other conditions, such as another schedule or layout (see `segments`), but those make another
point of a sweep and another variant in a comparison. Each setting declares which it is, in `config.schema`.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from llm_quant.config.effects import defaults, model_conditions, without_defaults
from llm_quant.runs.folder import section
from llm_quant.runs.metadata import Identity, Metadata
from llm_quant.runs.revisions import REVISIONS, revisions
from llm_quant.runs.segments import differing_in, own_hooks, stored_conditions
from logging_hooks.redaction import REDACTED

STARTING_WEIGHTS = "the starting weights"  # a digest of those behind INIT_FROM
BRANCH = "BRANCH_FROM"
CODE = "code"  # by setting, a digest of the user's own code in it. Formats 1 and 2 have none
# Among a variant's settings:
HISTORY, EARLIER_HOOKS, CODE_PREFIX = "earlier segments", "earlier hooks", f"{CODE}."


def differences(stored: Identity, now: Identity) -> list[str]:
    """Describe what keeps `now` from continuing the stored run. DATA counts only once `now` has it."""
    stored, now = without_defaults(stored), without_defaults(now)
    # A run with a checkpoint no longer needs its starting weights, which may have moved or changed since.
    ignored = {STARTING_WEIGHTS, CODE} if "DATA" in now else {STARTING_WEIGHTS, CODE, "DATA"}
    if STARTING_WEIGHTS in stored and stored[STARTING_WEIGHTS] == now.get(STARTING_WEIGHTS):
        ignored.add("INIT_FROM")
    keys = [key for key in stored | now if not _agree(stored.get(key), now.get(key)) and key not in ignored]
    changes = [_describe(key, (defaults() | stored).get(key), (defaults() | now).get(key)) for key in keys]
    edited = [key for key in edited_code(stored, now) if key not in keys]
    return changes + [f"the code of {key}, or a value that it reads, differs" for key in edited]


def edited_code(stored: Identity, now: Identity) -> list[str]:
    """Return the settings whose code is known to have changed."""
    before, current = section(stored, CODE), section(now, CODE)
    return [key for key in before | current if CODE in stored and before.get(key) != current.get(key)]


def _agree(stored: Any, now: Any) -> bool:
    """Compare two values. One that was taken for a secret, and so not stored, agrees with anything."""
    if isinstance(stored, dict) and isinstance(now, dict):
        return stored.keys() == now.keys() and all(_agree(stored[key], now[key]) for key in stored)
    return stored in (now, REDACTED)


def _describe(key: str, before: Any, now: Any) -> str:
    if key == "DATA":
        return "VAL_DATA, DATA or SPLIT gives other tokens"
    if key == "the frozen parameters":
        return f"{key} differ"
    if key == "TEACHER" and before and now:
        return "TEACHER has other weights or settings"
    if key == "TEACHER":
        return "TEACHER was set, and is now not" if before else "TEACHER was not set, and now is"
    if key == "TOKENIZER" or isinstance(before, dict) or isinstance(now, dict):
        return f"{key} differs"
    before, now = ("not set" if value is None else value for value in (before, now))
    return f"{key} was {before}, and is now {now}"


def has_other_start(stored: Identity, now: Identity) -> bool:
    """Return whether the weights behind INIT_FROM are known to have changed since the run began."""
    before, current = stored.get(STARTING_WEIGHTS), now.get(STARTING_WEIGHTS)
    return bool(before and current and before != current)


def with_start_of(identity: Identity, earlier: Identity) -> Identity:
    """Give an identity the starting weights of the `earlier` steps, which it goes on from."""
    own = {key: value for key, value in identity.items() if key != STARTING_WEIGHTS}
    return own | {key: value for key, value in earlier.items() if key == STARTING_WEIGHTS}


def signature(settings: dict[str, Any]) -> str:
    """Hash an identity together with the conditions of a sweep's point. sweep.json stores the hash.

    It leaves out the digests, which the point's own folder holds.
    """
    kept = without_defaults({key: settings[key] for key in settings.keys() - {STARTING_WEIGHTS, CODE}})
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()[:16]


def variant_settings(metadata: Metadata) -> dict[str, Any]:
    """Return the settings that the seeds of one variant share."""
    identity = {key: value for key, value in metadata["identity"].items() if key not in ("SEED", CODE)}
    code = {**section(metadata["identity"], CODE), "hooks": metadata["hooks_digest"]}
    identity["INIT_FROM"] = identity.pop(STARTING_WEIGHTS, identity.get("INIT_FROM"))
    if branch := metadata.get("branch"):  # each seed has a trunk of its own, so what counts is how it trained
        identity[BRANCH] = {"step": branch["step"], "before": branch["before"]}
    settings = {
        **model_conditions(metadata["model"]),
        **identity,
        **{f"schedule.{key}": value for key, value in metadata["schedule"].items()},
        **{f"layout.{key}": value for key, value in metadata["layout"].items()},
        "COMPILE": metadata["compile"],
        **stored_conditions(metadata),
        "hooks": own_hooks(metadata),
        **{CODE_PREFIX + key: digest for key, digest in code.items() if digest},
        **{key: value for key, value in revisions(metadata).items() if value != REVISIONS.get(key)},
        EARLIER_HOOKS: metadata["earlier_hooks"],
        HISTORY: differing_in(metadata["earlier_stages"], "loss"),
    }
    return without_defaults(settings)


def assume_code(variants: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    """For each run's `variant_settings`, return the digests to assume if it was stored without any.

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
    only = {rest: found[0] for rest, found in versions.items() if len(found) == 1}
    return [{} if code else only.get(rest, {}) for rest, code in zip(rests, codes, strict=True)]
