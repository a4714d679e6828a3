"""Hooks that write the step's record down. A new one is a file with a subclass of `base.Sink`.

W&B's is `wandb_hook`. It drives `wandb_client`, with the names of `wandb_labels` and `wandb_sweep`'s check.
"""
