"""One run: check its config, build its engine, train it."""
