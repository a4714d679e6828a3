"""Sets up one run from its config: checks it, builds its engine and hooks, and starts `colossal.Trainer`."""
