"""Keeps secrets out of all that a run stores or prints.

A secret is known by its name (`names`), or by its place or its shape in a text (`text`). `values` applies
that to a config's values and to messages, and hides each copy too; `source` applies it to a config's file.
"""

from logging_hooks.redaction.names import is_secret
from logging_hooks.redaction.source import redact_source
from logging_hooks.redaction.text import REDACTED
from logging_hooks.redaction.values import holds_secret, redact, remember_secrets, scrub

__all__ = ["REDACTED", "holds_secret", "is_secret", "redact", "redact_source", "remember_secrets", "scrub"]
