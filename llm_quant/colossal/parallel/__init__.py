"""How a model is divided among ranks, and what they exchange."""
