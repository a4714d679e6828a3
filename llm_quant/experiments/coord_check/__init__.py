"""The coordinate check: whether activations, and their updates, keep their size as a model gets wider."""
