"""A run folder: its files, what defines its run, and its state. Imports without torch."""
