"""The largest sizes of a model. They are far above any that has been trained, and stop only a slip."""

MOST_LAYERS = 2**12
MOST_WIDTH = 2**20  # and heads
MOST_MLP_WIDTH = 2**24
MOST_TOKEN_IDS = 2**26
MOST_POSITIONS = 2**27
MOST_EXPERTS = 2**18  # of all layers together
