"""Device-to-host copies. A step queues all of them first, and then synchronizes only once."""

import torch


class Reading:
    """An asynchronous copy of a tensor to the host. `values` waits for it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._copy = tensor.detach().flatten().to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def values(self) -> list[float]:
        if self._arrival is not None and not self._arrival.query():
            self._arrival.synchronize()
        return self._copy.tolist()


def wait_for_gpu() -> None:
    if not torch.cuda.current_stream().query():
        torch.cuda.synchronize()
