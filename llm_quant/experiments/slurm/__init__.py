"""SLURM's commands, scripts and site settings. Internal: see docs/slurm.md. `client` loads no torch."""
