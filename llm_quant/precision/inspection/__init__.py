"""Reports on a model: the precision that it really has, and what rounding does to a step."""
