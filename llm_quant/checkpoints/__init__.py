"""Stored weights: checkpoints, pretrained models and exports."""
