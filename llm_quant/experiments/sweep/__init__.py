"""Plan a grid of runs, run it on this machine, and tell how far it is. See docs/sweeps.md.

Internal. Import from the modules: `manifest` and `status` must load without torch.
"""
