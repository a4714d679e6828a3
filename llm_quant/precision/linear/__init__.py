"""The quantized linear layer: its three matmuls, and the kernels that compute them."""
