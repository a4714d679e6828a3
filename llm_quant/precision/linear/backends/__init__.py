"""The kernels that multiply quantized operands. `backend` has their interface, and `choose` picks one."""
