"""Weights whose only copy is codes and scales."""
