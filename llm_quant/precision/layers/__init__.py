"""Layers that take a recipe, their kernels, and what they report about it."""
