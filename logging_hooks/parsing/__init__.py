"""Reads the metrics in other tools' logs."""
