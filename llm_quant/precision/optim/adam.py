"""Adam that does not lose small updates to 16-bit weights."""

from collections.abc import Iterable
from typing import Any

import torch

from llm_quant.precision.formats.stochastic import store_stochastically
from llm_quant.precision.optim import eight_bit, one_pass
from llm_quant.precision.optim.protocol import Optimizer

# Elements converted to fp32 at a time: what fits a CPU's cache, and what keeps a GPU busy.
_CHUNK = {"cpu": 1 << 17, "cuda": 1 << 23}


class Adam(Optimizer):
    """Adam or AdamW on parameters of any dtype and shape, flat shards included.

    Each update is computed in fp32 by a fused kernel. `update` says how a 16-bit weight takes it:
    through an fp32 `"master"` copy, or by `"stochastic"` or `"nearest"` rounding, in which case a bf16
    weight's moments are bf16 and rounded the same way. `eight_bit` keeps the moments as bitsandbytes does.
    `compiled` makes the stochastic update of bf16 weights one pass, by `torch.compile`.
    """

    is_elementwise = True
    unpack_state = staticmethod(eight_bit.expand)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        decoupled: bool = True,
        update: str | None = None,
        eight_bit: bool = False,
        seed: int = 0,
        compiled: bool = False,
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))
        self.decoupled, self.update, self.eight_bit, self.seed = decoupled, update, eight_bit, seed
        self.compiled = compiled
        self.labels = {}  # seed a tensor's rounding; its position does by default

    @property
    def mup_settings(self) -> dict[str, Any]:
        return {**self.param_groups[0], "decoupled": self.decoupled}

    def state_of(self, param: torch.Tensor) -> dict[str, Any]:
        """The parameter's state, created on first use."""
        state = self.state[param]
        if state:
            return state
        rule = self.update_rule(param.dtype, self.update)
        state["step"] = 0
        if rule == "master":
            state["master"] = param.detach().float().contiguous()
        if self.eight_bit and param.numel() >= eight_bit.MIN_SIZE:
            state.update(eight_bit.zero_moments(param))
        else:
            dtype = _moment_dtype(param.dtype, rule)
            state["exp_avg"] = param.new_zeros(param.shape, dtype=dtype)
            state["exp_avg_sq"] = param.new_zeros(param.shape, dtype=dtype)
        return state

    @torch.no_grad()
    def step(self, closure: Any = None, grad_factor: float = 1.0) -> Any:
        """`grad_factor` multiplies the gradients in fp32, to unscale and clip them without rounding."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group_index, group in enumerate(self.param_groups):
            in_place = []
            compiled: dict[tuple[torch.device, int], dict[torch.Tensor, str]] = {}
            for index, param in enumerate(group["params"]):
                if param.grad is None:
                    continue
                state = self.state_of(param)
                state["step"] += 1
                # The kernel pairs elements by their place in memory, whatever the strides say.
                in_order = param.is_contiguous() and param.grad.is_contiguous()
                if in_order and param.dtype == state["exp_avg"].dtype == torch.float32:
                    in_place.append((param, param.grad, state["exp_avg"], state["exp_avg_sq"], state["step"]))
                else:
                    key = f"{self.seed}/{state['step']}/{self.labels.get(param, (group_index, index))}"
                    if self.compiled and in_order and self._rounds_all_stochastically(param):
                        compiled.setdefault((param.device, state["step"]), {})[param] = key
                    else:
                        self._update_in_chunks(group, param, grad_factor, key)
            for keys in compiled.values():
                one_pass.update(group, self.state, keys, grad_factor, self.decoupled, self.probe)
            if in_place:
                if grad_factor != 1:
                    torch._foreach_mul_([grad for _, grad, *_ in in_place], grad_factor)
                self._fused(group, in_place)
        return loss

    def _rounds_all_stochastically(self, param: torch.Tensor) -> bool:
        return self.state[param]["exp_avg"].dtype == torch.bfloat16 and self.update != "nearest"

    def _update_in_chunks(
        self, group: dict[str, Any], param: torch.Tensor, grad_factor: float, key: str
    ) -> None:
        assert param.grad is not None
        state, rule = self.state[param], self.update_rule(param.dtype, self.update)
        size = _CHUNK[param.device.type]
        values = param.contiguous()
        weights, grads = state.get("master", values).view(-1), param.grad.contiguous().view(-1)
        for start in range(0, len(weights), size):
            part = slice(start, start + size)
            weight, grad = weights[part].float(), grads[part].float()
            if grad_factor != 1:
                grad.mul_(grad_factor)
            if state["exp_avg"].dtype == torch.uint8:
                eight_bit.update(group, state, part, weight, grad, self.decoupled)
            else:
                stored = [state[name].view(-1)[part] for name in ("exp_avg", "exp_avg_sq")]
                exact = [moment.float() for moment in stored]
                self._fused(group, [(weight, grad, *exact, state["step"])])
                _store(stored[0], exact[0], rule, f"{key}/{start}/mean")
                _store(stored[1], exact[1], rule, f"{key}/{start}/square")
            target = values.view(-1)[part]
            if self.probe is None or rule in (None, "master"):
                _store(target, weight, rule, f"{key}/{start}")
            else:
                before = target.float()
                _store(target, weight.clone(), rule, f"{key}/{start}")
                self.probe(param, before, weight, target)
        if values is not param:
            param.copy_(values)

    def _fused(self, group: dict[str, Any], rows: list[Any]) -> None:
        """A row is a weight, its gradient and its two moments, all in fp32, and its step count."""
        *tensors, steps = map(list, zip(*rows, strict=True))
        counts = {step: rows[0][0].new_full((), step) for step in set(steps)}
        kernel: Any = torch._fused_adamw_ if self.decoupled else torch._fused_adam_
        kernel(
            *tensors,
            [],
            [counts[step] for step in steps],
            lr=float(group["lr"]),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )

    def state_bytes(self, size: int, dtype: torch.dtype, chosen: str | None) -> int:
        rule = self.update_rule(dtype, chosen)
        if self.eight_bit and size >= eight_bit.MIN_SIZE:
            moment = size + 4 * -(-size // eight_bit.BLOCK)
        else:
            moment = size * _moment_dtype(dtype, rule).itemsize
        return 2 * moment + (4 * size if rule == "master" else 0)

    def import_state(self, param: torch.Tensor, saved: dict[str, Any]) -> None:
        """8-bit moments that were cut anew come in fp32."""
        state = self.state_of(param)
        if state["exp_avg"].dtype != torch.uint8:
            saved = eight_bit.expand(saved)
        elif saved["exp_avg"].dtype != torch.uint8:
            saved = eight_bit.compress(saved, param.device)
        for name, value in state.items():
            state[name] = (
                value.copy_(saved[name].reshape(value.shape)) if torch.is_tensor(value) else saved[name]
            )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The base class would cast all state to the parameter's dtype, master copies included.
        groups = self.param_groups  # a scheduler writes to these very dicts, which the base class replaces
        super().load_state_dict({**state_dict, "state": {}})
        for group, loaded in zip(groups, self.param_groups, strict=True):
            group.update(loaded)
        self.param_groups = groups
        params = [param for group in self.param_groups for param in group["params"]]
        for index, state in state_dict["state"].items():
            self.state[params[index]] = {
                name: value.to(params[index].device, copy=True) if torch.is_tensor(value) else value
                for name, value in state.items()
            }


def _moment_dtype(weight: torch.dtype, rule: str | None) -> torch.dtype:
    """fp16 lacks the range for the second moment."""
    return torch.bfloat16 if weight == torch.bfloat16 and rule != "master" else torch.float32


def _store(target: torch.Tensor, exact: torch.Tensor, rule: str | None, key: str) -> None:
    if target.dtype == torch.float32:
        return  # `exact` is the target itself
    if rule == "stochastic":
        store_stochastically(target, exact, key)
    else:
        target.copy_(exact)
