"""Compares a model's fast paths with the plain path, and gives up those that compute something else."""
