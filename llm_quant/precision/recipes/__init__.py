"""Which operands of a layer's products are quantized, and which layers that applies to."""
