"""Adam that does not lose small updates to 16-bit weights."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from llm_quant.errors import InputError
from llm_quant.precision import triton
from llm_quant.precision.formats import moment_codes
from llm_quant.precision.formats.stochastic import seed_of, store_stochastically
from llm_quant.precision.optim import moments, one_pass
from llm_quant.precision.optim.protocol import Optimizer

# Elements converted to fp32 at a time: what fits a CPU's cache, and what keeps a GPU busy.
_CHUNK = {"cpu": 1 << 17, "cuda": 1 << 23}


class Adam(Optimizer):
    """Adam or AdamW on parameters of any dtype and shape, flat shards included.

    Each update is computed in fp32 by a fused kernel. `update` says how a 16-bit weight takes it:
    through an fp32 `"master"` copy, or by `"stochastic"` or `"nearest"` rounding, in which case a bf16
    weight's moments are bf16 and rounded the same way. `eight_bit` and `four_bit` pack the moments.
    On a GPU one launch updates all weights of a dtype. On a CPU, `compiled` makes the stochastic update of
    bf16 weights one pass, by `torch.compile`.
    """

    name = "Adam"
    is_elementwise = steps_in_parts = True
    unpack_state = staticmethod(moments.expand)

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
        four_bit: bool = False,
        seed: int = 0,
        compiled: bool = False,
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))
        if eight_bit and four_bit:
            raise InputError("Adam's moments take eight_bit or four_bit, and not both.")
        self.decoupled, self.update, self.seed, self.compiled = decoupled, update, seed, compiled
        self.moment_bits = 8 if eight_bit else 4 if four_bit else None
        if self.moment_bits:
            self.revision = 2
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
        state.update(self._zero_moments(param, rule))
        return state

    def _zero_moments(self, param: torch.Tensor, rule: str | None) -> dict[str, Any]:
        if packing := self._packing(param.numel()):
            return moments.zero_state(param, packing)
        dtype = moment_dtype(param.dtype, rule)
        return {name: param.new_zeros(param.shape, dtype=dtype) for name in ("exp_avg", "exp_avg_sq")}

    def _is_adams(self, param: torch.Tensor) -> bool:
        return True

    def _packing(self, size: int) -> moment_codes.Packing | None:
        return (
            moment_codes.PACKINGS[self.moment_bits] if self.moment_bits and size >= moments.MIN_SIZE else None
        )

    @torch.no_grad()
    def step(self, closure: Any = None, grad_factor: Any = 1.0) -> Any:
        """`grad_factor` multiplies the gradients in fp32, to unscale and clip them without rounding."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group_index, group in enumerate(self.param_groups):
            in_place = []
            on_gpu: dict[tuple[torch.device, torch.dtype, int], dict[torch.Tensor, Any]] = {}
            for index, param in enumerate(group["params"]):
                if param.grad is None or not self._is_adams(param):
                    continue
                state, label = self.state_of(param), self.labels.get(param, (group_index, index))
                state["step"] += 1
                if self._has_gpu_kernel(param):
                    on_gpu.setdefault((param.device, param.dtype, state["step"]), {})[param] = label
                elif _is_in_order(param) and param.dtype == torch.float32 and not moments.is_packed(state):
                    in_place.append((param, param.grad, state["exp_avg"], state["exp_avg_sq"], state["step"]))
                else:
                    keys, done = (f"{self.seed}/{state['step']}/{label}", f"{self.seed}/{label}"), 0
                    if self._has_one_pass(param):
                        done = one_pass.update(
                            group, param, state, keys, grad_factor, self.decoupled, self.probe
                        )
                    self._update_in_chunks(group, param, grad_factor, keys, done)
            for (device, *_), labels in on_gpu.items():
                with torch.cuda.device_of(next(iter(labels))):
                    self._update_on_gpu(group, labels, _on_device(grad_factor, device))
            if in_place:
                if grad_factor != 1:
                    torch._foreach_mul_([grad for _, grad, *_ in in_place], grad_factor)
                self._fused(group, in_place)
        return loss

    @property
    def skips_on_device(self) -> bool:
        return all(map(self._has_gpu_kernel, self._with_gradients()))

    def forget_step(self, params: Iterable[torch.Tensor] | None = None) -> None:
        for param in self._with_gradients() if params is None else params:
            self.state[param]["step"] -= 1

    def _with_gradients(self) -> list[torch.Tensor]:
        return [param for group in self.param_groups for param in group["params"] if param.grad is not None]

    def _has_gpu_kernel(self, param: torch.Tensor) -> bool:
        kind = (param.device.type, param.dtype, self.update, self.moment_bits)
        return _is_in_order(param) and triton.is_usable("Adam", _kernel_trial, *kind)

    def _update_on_gpu(self, group: dict[str, Any], labels: dict[Any, Any], factor: torch.Tensor) -> None:
        """The parameters share a dtype and a step count."""
        from llm_quant.precision.triton.adam import Kind, Operands, update

        first = next(iter(labels))
        step, rule = self.state[first]["step"], self.update_rule(first.dtype, self.update)
        kind = Kind(rule, self.decoupled, moment_dtype(first.dtype, rule), self._packing(moments.MIN_SIZE))
        shared = (group, step, seed_of(f"{self.seed}/{step}"), factor, kind)
        batch = []
        for param, label in labels.items():
            state, key = self.state[param], _noise_key(label)
            if self.probe is None or rule in (None, "master"):
                names = moments.Packed._fields if moments.is_packed(state) else ("exp_avg", "exp_avg_sq")
                batch.append(Operands(param, param.grad, state.get("master"), [state[n] for n in names], key))
                continue
            size = _CHUNK[param.device.type]
            for start in range(0, param.numel(), size):
                weight, grad = (each.view(-1)[start : start + size] for each in (param, param.grad))
                before, exact, stored = (
                    weight.float(),
                    weight.float(),
                    moments.stored_part(state, start, len(weight)),
                )
                update([Operands(weight, grad, exact, stored, key + start)], *shared)
                self.probe(param, before, exact, weight)
        if batch:
            update(batch, *shared)

    def _has_one_pass(self, param: torch.Tensor) -> bool:
        rule = self.update_rule(param.dtype, self.update)
        is_suited = param.dtype == torch.bfloat16 and rule == "stochastic" and param.is_cpu
        return self.compiled and is_suited and _is_in_order(param)

    def _update_in_chunks(
        self, group: dict[str, Any], param: torch.Tensor, grad_factor: float, keys: one_pass.Keys, first: int
    ) -> None:
        """Update the values from the `first` on."""
        assert param.grad is not None
        state, rule = self.state[param], self.update_rule(param.dtype, self.update)
        size, (key, lasting_key) = _CHUNK[param.device.type], keys
        values = param.contiguous()
        weights, grads = state.get("master", values).view(-1), param.grad.contiguous().view(-1)
        for start in range(first, len(weights), size):
            part = slice(start, start + size)
            weight, grad = weights[part].float(), grads[part].float()
            if grad_factor != 1:
                grad.mul_(grad_factor)
            stored = moments.stored_part(state, start, len(weight))
            if isinstance(stored, moments.Packed):
                exact = moments.read(stored, len(weight))
                self._fused(group, [(weight, grad, *exact, state["step"])])
                moments.write(stored, exact[0], exact[1], f"{lasting_key}/{start}", state["step"])
            else:
                exact = [moment.float() for moment in stored]
                self._fused(group, [(weight, grad, *exact, state["step"])])
                store(stored[0], exact[0], rule, f"{key}/{start}/mean")
                store(stored[1], exact[1], rule, f"{key}/{start}/square")
            target = values.view(-1)[part]
            if self.probe is None or rule in (None, "master"):
                store(target, weight, rule, f"{key}/{start}")
            else:
                before = target.float()
                store(target, weight.clone(), rule, f"{key}/{start}")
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

    def state_bytes(self, size: int, dtype: torch.dtype, chosen: str | None, is_matrix: bool = False) -> int:
        rule = self.update_rule(dtype, chosen)
        packing = self._packing(size)
        both = packing.nbytes(size) if packing else 2 * size * moment_dtype(dtype, rule).itemsize
        return both + (4 * size if rule == "master" else 0)

    def import_state(self, param: torch.Tensor, saved: dict[str, Any]) -> None:
        """Moments that were cut anew, or packed in another way, are rounded again."""
        state = self.state_of(param)
        is_alike = (
            moments.is_packed(saved) and saved["mean_codes"].dtype == state.get("mean_codes", param).dtype
        )
        saved = saved if is_alike else moments.expand(saved)
        if moments.is_packed(state) and not is_alike:
            mean, square = (saved[name].flatten() for name in ("exp_avg", "exp_avg_sq"))
            for start in range(0, len(mean), size := _CHUNK[param.device.type]):
                part = [each[start : start + size].to(param.device, torch.float32) for each in (mean, square)]
                blocks = moments.part_of(state, start, len(part[0]))
                moments.write(blocks, part[0], part[1], f"import/{start}", step=0)
        self._copy_state(state, saved)

    @staticmethod
    def _copy_state(state: dict[str, Any], saved: dict[str, Any]) -> None:
        for name in state.keys() & saved.keys():
            value = state[name]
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
            if state:
                self.import_state(params[index], state)


def _is_in_order(param: Any) -> bool:
    """Fused kernels pair elements by their place in memory, whatever the strides say."""
    return param.is_contiguous() and param.grad.is_contiguous()


def _on_device(factor: float | torch.Tensor, device: torch.device) -> torch.Tensor:
    if isinstance(factor, torch.Tensor):
        return factor
    return torch.full((), factor, dtype=torch.float32, device=device)


@functools.cache
def _noise_key(label: Any) -> int:
    return seed_of(str(label), size=4)


def _kernel_trial(device_type: str, dtype: torch.dtype, update: str | None, bits: int | None) -> bool:
    weights = []
    for has_kernel in (True, False):
        weight = torch.linspace(-0.5, 0.5, 5000, dtype=torch.float32, device=device_type).to(dtype)
        optimizer = Adam(
            [weight], lr=0.1, weight_decay=0.5, update=update, eight_bit=bits == 8, four_bit=bits == 4
        )
        vars(optimizer)["_has_gpu_kernel"] = lambda _, has_kernel=has_kernel: has_kernel
        gradients = [(weight * frequency).cos() for frequency in (30, 70)]
        for weight.grad in gradients:
            optimizer.step(grad_factor=0.5)
        weights.append(weight.float())
    # Packed moments are rounded with other noise, which the second step shows.
    tolerance = 4 * torch.finfo(dtype).eps + {None: 1e-5, 8: 0.005, 4: 0.06}[bits]
    return bool(((weights[0] - weights[1]).abs() < tolerance).all())


def moment_dtype(weight: torch.dtype, rule: str | None) -> torch.dtype:
    """fp16 lacks the range for the second moment."""
    return torch.bfloat16 if weight == torch.bfloat16 and rule != "master" else torch.float32


def store(target: torch.Tensor, exact: torch.Tensor, rule: str | None, key: str) -> None:
    if target.dtype == torch.float32:
        return  # `exact` is the target itself
    if rule == "stochastic":
        store_stochastically(target, exact, key)
    else:
        target.copy_(exact)
