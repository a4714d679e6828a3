"""Find the cheapest recipes, by layer and product, that keep the loss within a tolerance: docs/search.md."""
