"""From a checked config to an engine."""
