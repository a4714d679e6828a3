"""Find the cheapest recipes, by layer and matmul, that keep the loss within a tolerance: docs/search.md."""
