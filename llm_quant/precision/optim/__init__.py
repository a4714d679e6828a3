"""Optimizers, master weights and the loss scale."""
