"""Any optimizer behind our protocol, by running it on fp32 copies of the 16-bit weights."""

from typing import Any

import torch

from llm_quant.precision.optim.protocol import Optimizer
from llm_quant.precision.weights.tensor import is_stored

_ELEMENTWISE = tuple(
    getattr(torch.optim, name)
    for name in ("Adam", "AdamW", "Adamax", "Adadelta", "NAdam", "RAdam", "RMSprop", "SGD")
)


class MasterWeights(Optimizer):
    """Runs an optimizer on fp32 master weights. If that sets `is_elementwise`, it can run on shards."""

    updates = ("master",)
    widens_all_gradients = True

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__([dict(group) for group in optimizer.param_groups], optimizer.defaults)
        self.inner = optimizer
        self.is_elementwise = type(optimizer) in _ELEMENTWISE or getattr(optimizer, "is_elementwise", False)
        self.masters: dict[torch.Tensor, torch.Tensor] = {}
        for group in optimizer.param_groups:
            for param in group["params"]:
                if param.dtype != torch.float32 and not is_stored(param):  # a stored one is frozen
                    self.masters[param] = param.detach().float().requires_grad_(param.requires_grad)
                    if param in optimizer.state:  # Adagrad creates its state at once
                        optimizer.state[self.masters[param]] = {
                            name: value.float() if torch.is_tensor(value) else value
                            for name, value in optimizer.state.pop(param).items()
                        }
            group["params"] = [self.masters.get(param, param) for param in group["params"]]
        self._synced = [dict(group) for group in self.param_groups]

    @property
    def given_groups(self) -> list[dict[str, Any]]:
        return self.inner.param_groups

    def state_bytes(self, size: int, dtype: torch.dtype, chosen: str | None, is_matrix: bool = False) -> int:
        """Extrapolate from a similar weight's state. This may take a step, so call it only on a sample."""
        weights = [weight for group in self.inner.param_groups for weight in group["params"]]
        weight = max(weights, key=lambda each: (each.dim() == 2) == is_matrix)
        if weight.grad is None:
            for each in weights:
                each.grad = torch.ones_like(each)
            self.inner.step()
        held = sum(
            each.nbytes for each in self.inner.state[weight].values() if torch.is_tensor(each) and each.dim()
        )
        return int(held / weight.numel() * size) + (0 if dtype == torch.float32 else 4 * size)

    def _sync_groups(self) -> None:
        """Copy changes between both optimizers' groups. Schedulers write to either, and Prodigy does too."""
        for group, inner, synced in zip(
            self.param_groups, self.inner.param_groups, self._synced, strict=True
        ):
            for name in group.keys() - {"params"}:
                if name not in synced or group[name] is not synced[name]:
                    inner[name] = group[name]
            group.update({name: value for name, value in inner.items() if name != "params"})
            synced.update(group)

    @torch.no_grad()
    def step(self, closure: Any = None, grad_factor: float = 1.0) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._sync_groups()
        for group, inner_group in zip(self.param_groups, self.inner.param_groups, strict=True):
            for param, master in zip(group["params"], inner_group["params"], strict=True):
                master.grad = None if param.grad is None else param.grad.float().mul_(grad_factor)
        self.inner.step()
        self._sync_groups()
        for param, master in self.masters.items():
            param.copy_(master)
            master.grad = None
        return loss

    def export_state(self, param: torch.Tensor) -> dict[str, Any]:
        master = self.masters.get(param)
        if master is None:
            return self.inner.state.get(param, {})
        return {**self.inner.state.get(master, {}), "master": master.detach()}

    @torch.no_grad()
    def import_state(self, param: torch.Tensor, saved: dict[str, Any]) -> None:
        state = dict(saved)
        # Without these options, torch keeps step counts on the CPU.
        counts_on_device = any(group.get("fused") or group.get("capturable") for group in self.param_groups)
        for name, value in saved.items():
            if torch.is_tensor(value) and value.dim():
                shape = param.shape if value.numel() == param.numel() else value.shape
                state[name] = value.to(param.device, copy=True).reshape(shape)
            elif torch.is_tensor(value):
                state[name] = value.to(param.device if counts_on_device else "cpu", copy=True)
        master = state.pop("master", None)
        if param in self.masters:
            self.masters[param].copy_(master)
        self.inner.state[self.masters.get(param, param)] = state

    def state_dict(self) -> dict[str, Any]:
        self._sync_groups()
        return {**self.inner.state_dict(), "masters": [master.detach() for master in self.masters.values()]}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._sync_groups()  # or a change still pending would override what is loaded
        self.inner.load_state_dict({name: state_dict[name] for name in ("state", "param_groups")})
        self._sync_groups()
        for master, saved in zip(self.masters.values(), state_dict["masters"], strict=True):
            master.copy_(saved)
