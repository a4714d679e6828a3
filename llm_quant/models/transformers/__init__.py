"""Any causal model of transformers."""
