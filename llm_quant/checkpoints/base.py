"""The frozen base of a run with adapters. Its checkpoints lack it, and say how to find it by its content."""

import functools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from llm_quant import notices
from llm_quant.checkpoints import stored
from llm_quant.checkpoints.rounding import for_training, stored_weights, with_codes
from llm_quant.checkpoints.source import Pretrained, digest_of
from llm_quant.errors import InputError
from llm_quant.models.protocol import Spec, WeightSource
from llm_quant.precision import Quantizer, store_weights
from llm_quant.precision.recipes.choices import Choice, any_learns_scales
from llm_quant.precision.recipes.storage import quantization_from_json, quantizer_from_json, to_json
from llm_quant.precision.weights.tensor import StoredWeight

logger = logging.getLogger(__name__)

LINK = "base"  # in a run's folder: the user's link to a base that has moved


@dataclass(frozen=True)
class Base:
    spec: Spec  # the run's
    start: Pretrained | None  # as `for_training` gives it; None if the weights are drawn from the seed
    seed: int
    quantization: dict[str, Choice]  # that the run began with
    stored: Quantizer | None  # STORED_WEIGHTS
    _last: dict[str, Any] = field(default_factory=dict)  # an export asks for each weight several times

    @functools.cached_property
    def weights(self) -> WeightSource:
        """What fills the run's model."""
        if self.start is None:
            return self.spec.first_weights(self.spec.skeleton(), self.seed)
        return self.start.weight if self.stored is None else with_codes(self.start, self.stored)

    @functools.cached_property
    def _parameters(self) -> dict[str, Any]:
        store_weights(model := self.spec.skeleton(), self.stored)
        return dict(model.named_parameters())

    def held(self, name: str) -> torch.Tensor:
        """Return a parameter as the run holds it, or as its `codes` if it has those."""
        param = self._parameters[name]
        return (
            self.weights(name, param.shape).to(param.dtype) if (codes := self.codes(name)) is None else codes
        )

    def codes(self, name: str) -> StoredWeight | None:
        """Return a parameter that the run stores, to be decoded to fp32."""
        if not isinstance(param := self._parameters[name], StoredWeight):
            return None
        if name not in self._last:
            weight = StoredWeight.empty(
                param.shape, param.quantizer, torch.float32, "cpu", param.is_transposed
            )
            self._last.clear()
            self._last[name] = weight.copy_(self.weights(name, param.shape))
        return self._last[name]

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the weights, whichever files hold them. Of drawn ones, the first block's tell enough."""
        if self.start is not None and not any_learns_scales(self.start.quantization):
            return self.start.digest()
        if self.start is not None:
            read = stored_weights(self.start, every_recipe=False)
            values = (rounding.round(value) if rounding else value for _, value, rounding in read)
        else:
            model = self.spec.skeleton()
            first = set(model.blocks[0].parameters())
            values = (self.weights(name, p.shape) for name, p in model.named_parameters() if p in first)
        return digest_of(values)

    @functools.cached_property
    def keeps_codes(self) -> bool:
        """Whether the run takes its first block's codes from the files as they are, and does not round."""
        if self.start is None or self.stored is None:
            return False
        model = self.spec.skeleton()
        first = {param for param in model.blocks[0].parameters() if param.dim() > 1}
        name, param = next((name, param) for name, param in model.named_parameters() if param in first)
        weight = self.weights(name, param.shape)
        return isinstance(weight, StoredWeight) and weight.quantizer == self.stored

    def protect(self) -> None:
        """Keep the run that the base is a checkpoint of from deleting it as it goes on."""
        if self.start is None or self.start.step is None:
            return
        path = Path(self.start.name).resolve()
        if not (path / stored.MANIFEST).exists():
            path = path / "checkpoints" / stored.folder_name(self.start.step)
        is_final = self.start.run_state == "finished" and [path] == stored.list_checkpoints(path.parent)[:1]
        if is_final or path.parent.name != "checkpoints":  # neither is ever deleted
            return
        try:
            (path / stored.IS_A_BASE).open("a").close()
        except OSError as error:
            logger.warning(
                f"Warning: {path} cannot be marked as the adapters' base ({error.strerror}). If its run goes "
                "on, it will delete it, and the adapters are useless without it. Keep a copy."
            )

    def to_json(self, run: Path) -> dict[str, Any]:
        """Describe it for a checkpoint of that run, with every place to look for it."""
        places = []
        if self.start is not None:
            path = Path(self.start.name).expanduser()
            # The relative path holds when both are moved together.
            local = [str(_resolved(path)), os.path.relpath(_resolved(path), run.resolve())]
            places = local if path.exists() else [self.start.name]
        found_by = {"digest": self.digest, "places": places, "step": self.start and self.start.step}
        grid = {"stored": to_json(self.stored), "keeps_codes": self.keeps_codes}
        return {**found_by, "recipes": to_json(self.quantization), **grid}


def find_base(checkpoint: stored.Checkpoint, spec: Spec, open_pretrained: Callable[..., Pretrained]) -> Base:
    """Open the base that a checkpoint's adapters were trained on, and refuse any other."""
    about, seed = checkpoint.manifest["lora"]["base"], checkpoint.manifest["seed"]
    quantization, grid = quantization_from_json(about["recipes"]), about["stored"]
    made = functools.partial(
        Base, spec, seed=seed, quantization=quantization, stored=grid and quantizer_from_json(grid)
    )
    if not about["places"]:
        check_same_base(drawn := made(None), checkpoint)
        return drawn
    kind, problems = "TransformersLM" if "config" in checkpoint.manifest["model"] else "QuantGPT", []
    for place in _places(checkpoint):
        try:
            with notices.held_back():  # they are about a run that the user did not ask for
                start = for_training(open_pretrained(place, "base", kind), quantization)
        except InputError as error:
            problems.append(str(error).removeprefix("base "))
            continue
        if (base := made(start)).digest == about["digest"]:
            _warn_of_lost_codes(base, about)
            return base
        problems.append(f"{place} holds other weights.")
    raise InputError(
        f"it holds only adapters, and needs their base, {_named(about)}. "
        f"{' '.join(problems) or 'That is gone.'} If it has moved, link to it: "
        f"ln -sfn NEW_PLACE {_run_of(checkpoint) / LINK}"
    )


def check_same_base(base: Base, checkpoint: stored.Checkpoint) -> None:
    about = checkpoint.manifest["lora"]["base"]
    if base.digest == about["digest"]:
        _warn_of_lost_codes(base, about)
        return
    if base.start is None:
        raise InputError(
            f"the base of {checkpoint.path} was drawn from SEED, and these versions of torch and "
            "transformers draw other weights. Use those in the run's config.json."
        )
    raise InputError(
        f"INIT_FROM {base.start.name} holds other weights than the base of the adapters in "
        f"{checkpoint.path}, which is {_named(about)}. Name that where it is now, or start a new run."
    )


def _warn_of_lost_codes(base: Base, about: dict[str, Any]) -> None:
    """The digest is of values, and rounding those again may give other scales than training or `quantize`."""
    had_codes = about.get("keeps_codes") and base.stored == quantizer_from_json(about["stored"])
    if had_codes and base.start is not None and not base.keeps_codes:
        logger.warning(
            f"Warning: {base.start.name} has the values of the adapters' base, but not its codes. They are "
            f"rounded again, so the model may differ from the one that was trained on {_named(about)}."
        )


def _named(about: dict[str, Any]) -> str:
    return about["places"][0] + (f" at step {about['step']:,}" if about["step"] else "")


def _run_of(checkpoint: stored.Checkpoint) -> Path:
    """Return the folder of a checkpoint's run, or its own if it was copied out of that."""
    path = checkpoint.path.resolve()
    return path.parents[1] if path.parent.name == "checkpoints" else path


def _places(checkpoint: stored.Checkpoint) -> list[str]:
    """Return the places where the base may be. Of a run, which may have gone on, that is a checkpoint."""
    about, run = checkpoint.manifest["lora"]["base"], _run_of(checkpoint)
    on_hub = [] if Path(about["places"][0]).is_absolute() else about["places"]
    paths = [_resolved(run / each) for each in (LINK, *about["places"]) if each not in on_hub]
    step = Path("checkpoints", stored.folder_name(about["step"] or 0))
    found = (path / step if (path / step).exists() else path for path in paths if path.exists())
    others = (path for path in found if path != run and path.parent != run / "checkpoints")  # not itself
    return [*dict.fromkeys(map(str, others)), *on_hub]


def _resolved(path: Path) -> Path:
    """Follow links, but not past a GGUF file's name, which the hub's cache links to a nameless blob."""
    while path.suffix.lower() != ".gguf" and path.is_symlink() and path.exists():
        path = path.parent / path.readlink()
    return path.parent.resolve() / path.name if path.is_symlink() else path.resolve()
