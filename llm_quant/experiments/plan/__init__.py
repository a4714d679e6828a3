"""Size a run without allocating it: memory, traffic, and the layouts that would fit."""
