"""A run folder: its files, what defines its run, and its state. Imports neither torch nor ColossalAI.

config.json holds the run's *metadata*, metrics.jsonl a *record* for each step, and summary.json how the
latest *start* ended. A run that was stopped and continued has had several starts.
"""
