"""Conversations: from a file's `records` to `messages`, through the `template` to ids, and into windows."""
