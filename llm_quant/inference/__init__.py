"""Score and sample trained weights."""
