"""Our `torch.nn` layers, and how recipes are put on the layers of any model."""
