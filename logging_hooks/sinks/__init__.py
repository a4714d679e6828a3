"""Hooks that write the step's record down."""
