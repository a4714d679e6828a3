"""`SAVED_ACTIVATIONS`: what the backward pass keeps, and in how many bits, eager and compiled."""
