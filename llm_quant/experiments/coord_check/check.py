"""From a config to the models that a check trains, and from their trials to a verdict."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from typing import Any, cast

from llm_quant.colossal.placement import Placement
from llm_quant.colossal.world import launch
from llm_quant.config import RunConfig
from llm_quant.config.parallel import Parallel
from llm_quant.errors import InputError, prefixing
from llm_quant.experiments.coord_check.slopes import Slope, fit_slopes
from llm_quant.experiments.coord_check.trials import SMALLER, Curves, Trials
from llm_quant.experiments.plan.estimate import Planner
from llm_quant.precision import Recipe
from llm_quant.precision.communication import Communication
from llm_quant.run_setup.build.data import build_loaders, open_data
from llm_quant.run_setup.build.engine import launch_config
from llm_quant.run_setup.build.numerics import numerics
from llm_quant.run_setup.check.run import Setup, check_run

logger = logging.getLogger(__name__)

MUP, STANDARD, NO_RECIPE = "mup", "standard", "mup_no_recipe"
_FEWEST_WIDTHS = 3
# The settings that a check switches off, with their values when off.
_UNUSED: dict[str, Any] = {
    "communication": Communication(),
    "COMPILE": False,
    "INIT_FROM": None,
    "BRANCH_FROM": None,
    "lora": None,
    "quantization_schedule": {},
    "hooks": (),
}


@dataclass(frozen=True)
class Outcome:
    label: str
    curves: Curves
    slopes: list[Slope]

    @property
    def failures(self) -> list[Slope]:
        return [slope for slope in self.slopes if not slope.passes]

    @property
    def passes(self) -> bool:
        return not self.failures


class Check:
    """One coordinate check. Creating it reads the data, and refuses bad input before anything trains."""

    def __init__(
        self, config: RunConfig, widths: Sequence[int], steps: int, seeds: int, tolerance: float
    ) -> None:
        self.config = config = _in_one_process(config)
        self.steps, self.seeds, self.tolerance = steps, seeds, tolerance
        given = check_run(config, 1)
        if not given.spec.takes_mup:
            raise InputError(
                f"{config.path}: model.type = {given.model.name} has no μP. Use QuantGPT or a quant_gpt2_*."
            )
        for notice in given.notices:
            logger.warning(notice)
        self.base_width = given.spec.mup_base_width or given.spec.hidden_size
        if given.spec.mup_base_width is None:
            logger.warning(f"model.mup_base_width is not set: the check takes the model's {self.base_width}.")
        self.spec = dataclasses.replace(cast(Any, given.spec), mup_base_width=self.base_width)
        smallest = self.base_width if self.base_width % (2 * self.spec.num_heads) else self.base_width // 2
        self.widths = sorted(set(widths)) or [smallest * factor for factor in (1, 2, 4, 8)]
        if len(self.widths) < _FEWEST_WIDTHS:
            raise InputError(f"--widths needs at least {_FEWEST_WIDTHS} different widths, to fit a slope.")
        no_mup = {key: None for key in vars(self.spec) if key.startswith("mup_")}
        self._mup, self._standard = self._at_each_width(config), self._at_each_width(config, **no_mup)
        _check_fits(self._mup[-1])
        self._corpus = open_data(given)
        build_loaders(given, self._corpus, 0)

    def _at_each_width(self, config: RunConfig, **changes: Any) -> list[Setup]:
        setups = []
        for width in self.widths:
            model = {"type": self.spec.family, **vars(self.spec), **changes, "hidden_size": width}
            with prefixing(f"At width {width}"):
                setups.append(check_run(dataclasses.replace(config, model=model), 1))
        return setups

    def run(self, progress_bar: Callable[[str, int], AbstractContextManager]) -> dict[str, Outcome]:
        """Train with and without μP. If μP fails under a recipe, also without it, to see if it is the cause.

        `progress_bar` takes a label and a number of trials, and yields a function to call after each.
        """
        mup = f"μP without its {self.spec.mup_without} rule" if self.spec.mup_without else "μP"
        chosen = [choice for choice in self.config.quantization.values() if isinstance(choice, Recipe)]
        recipes = "".join(dict.fromkeys(f", {recipe.name}" for recipe in chosen))
        world = launch(launch_config(self._mup[0]), placement=Placement(), seed=self.config.seed)
        trials = Trials(world, self._corpus, self.steps, self.seeds)

        def outcome(label: str, setups: list[Setup]) -> Outcome:
            logger.info(f"Training {len(setups) * self.seeds} models: {label}")
            with progress_bar("", len(setups) * self.seeds) as advance:
                curves = trials.run(setups, advance)
            return Outcome(label, curves, fit_slopes(curves, self.tolerance))

        with closing(world), numerics(self.config, world.device):
            outcomes = {MUP: outcome(mup + recipes, self._mup)}
            outcomes[STANDARD] = outcome("standard" + recipes, self._standard)
            if recipes and not outcomes[MUP].passes:
                plain = self._at_each_width(dataclasses.replace(self.config, quantization={}))
                outcomes[NO_RECIPE] = outcome(f"{mup}, no recipe", plain)
        return outcomes


def _check_fits(widest: Setup) -> None:
    planner = Planner(widest)
    peak, target = planner.memory(planner.own).peak, planner.target
    if peak > target.limit:
        raise InputError(
            f"Width {widest.spec.hidden_size} needs about {peak / 2**30:,.1f} GiB, and {target.name} allows "
            f"{target.limit / 2**30:,.1f}. {SMALLER}"
        )


def _in_one_process(config: RunConfig) -> RunConfig:
    parallel = config.parallel
    unused = {"parallel": parallel.ranks_per_replica > 1, "zero": parallel.zero}
    unused |= {key: getattr(config, key.lower()) for key in _UNUSED}
    if keys := [key for key, is_set in unused.items() if is_set]:
        logger.warning(
            f"Not used: {', '.join(keys)}. The check trains fresh models, uncompiled, in one process."
        )
    alone = Parallel(micro_batches=parallel.micro_batches)
    return dataclasses.replace(config, parallel=alone, **{key.lower(): off for key, off in _UNUSED.items()})
