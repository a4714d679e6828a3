"""The largest sizes of a run. They are far above any that has been trained, and stop only a slip."""

MOST_SEQUENCES = 2**24  # in a step, and so in each of its parts
MOST_LENGTH = 2**27
MOST_RANKS = 2**20
MOST_WORKERS = 2**10
MOST_EPOCHS = 10**12
MOST_SECONDS = 10**8
