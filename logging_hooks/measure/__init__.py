"""Hooks that put numbers in the step's record."""
