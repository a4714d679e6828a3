"""The search itself: a baseline, branches off its early steps, and a check on seeds of its own."""

import itertools
import shutil
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from llm_quant.checkpoints.stored import folder_name, list_checkpoints
from llm_quant.errors import Diverged
from llm_quant.experiments.compare import Gap, Result, paired_gap
from llm_quant.experiments.compare.comparison import CONFIDENCE
from llm_quant.experiments.compare.intervals import FIRST_LOOK, margin
from llm_quant.experiments.compare.runs import MODEL_MEMORY, find_runs
from llm_quant.experiments.decide import until_decided
from llm_quant.experiments.search.assignment import ALL, BACKWARD, Assignment, Pick, as_setting, from_json
from llm_quant.experiments.search.costs import ModelMemory
from llm_quant.experiments.search.harms import measure_harms
from llm_quant.experiments.search.proposal import Forecast, Harms, cheapest
from llm_quant.experiments.search.task import BASELINE, BASELINE_SEEDS, BRANCHES, CHECK, SEEDS, Task
from llm_quant.experiments.sweep.grid import Candidate
from llm_quant.precision.inspection.names import place_of
from llm_quant.runs.folder import RunFolder

Train = Callable[[Sequence[Candidate], Path, int | None], None]  # the last is a budget of seeds
_ROUNDS = 3
_NEIGHBOURS = (1.0, 0.5, 1.5)  # the gaps allowed to a round's proposals, as multiples of the aim
_SAME_COST = 0.02  # costs this close count as equal, as a share of the most that could be saved
_MARGINS = 1.5  # the aim lies this many of the final check's margins of error below the tolerance
_FIRST_FRESH_SEED = 101


@dataclass
class Trial:
    name: str
    assignment: Assignment
    cost: float
    branches: Gap | None = None  # None if one diverged
    check: Result | None = None
    measured_memory: float | None = None  # in the check, as a share of the baseline's
    saves_nothing: bool = False  # the check measured no saving of memory, despite the estimate


def _losses(folders: Iterable[Path]) -> dict[int, float] | None:
    """Return validation losses by seed, or None if a run diverged.

    They only steer the search, so a hook that was repaired between two seeds does not set those apart.
    """
    runs = find_runs(folders)
    losses = {run.seed or 0: run.val_loss for run in runs if run.val_loss is not None}
    return losses if len(losses) == len(runs) else None


class Search:
    """One search. `trials`, `harms` and `found` hold what it has learned so far, for the report."""

    def __init__(self, task: Task, train: Train, tell: Callable[[str], None]) -> None:
        self.task, self._train, self._tell = task, train, tell
        self.trials: list[Trial] = []
        self.harms: Harms = {}
        self.found: Trial | None = None
        self.runs: set[Path] = set()
        self._noise = 0.0

    def run(self) -> None:
        task = self.task
        if not task.recipes:
            return
        self._step(f"Training the baseline, whose first {task.trunk_steps:,} steps are the branches' trunk")
        trunks = self._train_baseline()
        self._step("Measuring each layer's sensitivity")
        self.harms = task.state.once("harms", lambda: measure_harms(trunks, task.recipes, task.windows))
        self._step(f"Branching with {task.recipes[0]} in the usual places")
        self._branch(self._usual())
        for round_ in range(1, _ROUNDS + 1):
            proposals = task.state.once(f"round {round_}", self._propose)
            if not proposals:
                break
            self._step(f"Branching with proposals, round {round_}")
            self._branch({name: from_json(each) for name, each in proposals.items()})
        by_name = {each.name: each for each in self.trials}
        for name in task.state.once("finalists", self._finalists):
            self._step(f"Checking {name} from the first step, on new seeds")
            if self._passes_check(by_name[name]):
                self.found = by_name[name]
                break

    def _step(self, text: str) -> None:
        self._tell(f"\n{text}. Runs so far: {len(self.runs)} of at most {self.task.budget}.")

    def _run(self, candidates: Sequence[Candidate], folder: Path, seed_budget: int | None = None) -> None:
        self._train(candidates, folder, seed_budget)
        self.runs |= {folder / each.name for each in candidates}

    def _train_baseline(self) -> list[Path]:
        task = self.task
        # Each stop saves too, so no smaller count is sure to keep the trunk.
        kept = {"SAVE_STEPS": task.trunk_steps, "KEEP_CHECKPOINTS": task.steps}
        candidates = [task.candidate(BASELINE, seed, kept) for seed in BASELINE_SEEDS]
        self._run(candidates, task.out / BRANCHES)
        runs = [task.out / BRANCHES / each.name for each in candidates]
        if (losses := _losses(runs)) is None:
            raise Diverged("The baseline diverged with no recipe. Lower its rate, and choose another --out.")
        self._noise = statistics.stdev(losses.values())
        needed = (folder_name(task.trunk_steps), folder_name(task.steps))
        for checkpoint in itertools.chain(*(list_checkpoints(RunFolder(run).checkpoints) for run in runs)):
            if checkpoint.name not in needed:
                shutil.rmtree(checkpoint)
        return runs[: len(SEEDS)]

    def _usual(self) -> dict[str, Assignment]:
        """Return what people assign by hand. The first two tell forward harm from backward harm."""
        name, layers = self.task.recipes[0], self.task.costs.layers
        blocks = {layer: place[0] for layer in layers if (place := place_of(layer))}
        inner = {layer for layer, block in blocks.items() if 0 < block < max(blocks.values())}
        usual: dict[str, Assignment] = {
            name: dict.fromkeys(layers, Pick(name, ALL)),
            f"{name}-backward": dict.fromkeys(layers, Pick(name, BACKWARD)),
        }
        if inner:
            usual[f"{name}-inner-blocks"] = dict.fromkeys(layers) | dict.fromkeys(inner, Pick(name))
        return usual

    def _branch(self, assignments: dict[str, Assignment]) -> None:
        task, folder = self.task, self.task.out / BRANCHES
        trunks = {seed: folder.resolve() / f"{BASELINE}-seed{seed}" for seed in SEEDS}
        step = Path("checkpoints", folder_name(task.trunk_steps))
        candidates = [
            task.candidate(name, seed, {"quantization": as_setting(each), "BRANCH_FROM": trunks[seed] / step})
            for seed in SEEDS
            for name, each in assignments.items()
        ]
        self._run(candidates, folder)
        baseline = _losses(trunks.values()) or {}
        for name, assignment in assignments.items():
            losses = _losses(folder / each.name for each in candidates if each.variant == name)
            trial = Trial(name, assignment, task.costs.of(assignment), paired_gap(losses or {}, baseline))
            self.trials.append(trial)
            loss = f"{trial.branches.mean:+.4f} nats" if trial.branches else "diverged"
            self._tell(f"{name}: {loss}, at an estimated {trial.cost:.3f} of the cost.")

    def _forecast(self) -> Forecast:
        """Fit a forecast to the branches. One that diverged counts as far worse than any other."""
        trials, tolerance = self.trials, self.task.tolerance
        worst = 4 * max(tolerance, *(each.branches.mean for each in trials if each.branches), 0)
        gaps = [(each.assignment, each.branches.mean if each.branches else worst) for each in trials]
        return Forecast(self.harms).fitted(gaps, tolerance / 20)

    def _aim(self) -> float:
        """Return the largest gap of a branch whose whole runs are likely to pass the final check.

        A branch misses the trunk's part of the gap, and most of the noise: that comes from the first steps.
        """
        task = self.task
        reserve = _MARGINS * self._noise * margin(task.check_seeds, CONFIDENCE, task.check_seeds)
        return max(task.tolerance - reserve, task.tolerance / 3) * (1 - task.trunk_steps / task.steps)

    def _propose(self) -> dict[str, Assignment]:
        task, trials = self.task, self.trials
        forecast, aim = self._forecast(), self._aim()
        known = [each.assignment for each in trials]
        close = _SAME_COST * task.costs.most_saved(task.recipes[0])
        room = task.most_trials - len(trials)
        for share in _NEIGHBOURS:
            proposal = cheapest(task.costs, forecast, share * aim)
            is_known = any(
                abs(task.costs.of(each) - task.costs.of(proposal)) < close
                and forecast.gap(each) < forecast.gap(proposal) + aim / 4
                for each in known
            )
            if any(proposal.values()) and not is_known:
                known.append(proposal)
        numbers = itertools.count(sum(each.name.startswith("mix") for each in trials) + 1)
        return {f"mix{next(numbers)}": each for each in known[len(trials) :][:room]}

    def _finalists(self) -> list[str]:
        """Name the cheapest trial that should pass, and a safer one. Each passes by luck 2.5% of the time."""
        forecast, aim = self._forecast(), self._aim()
        # Of many noisy gaps the lowest are lucky, so each is pulled halfway to the forecast.
        expected = {
            each.name: (each.branches.mean + forecast.gap(each.assignment)) / 2
            for each in sorted(self.trials, key=lambda each: each.cost)
            if each.branches and each.cost < 1
        }
        hopeful = [name for name in expected if expected[name] <= self.task.tolerance]
        if not hopeful:
            return []
        safest = min(hopeful, key=expected.__getitem__)
        first = next((name for name in hopeful if expected[name] <= aim), safest)
        second = next((name for name in hopeful if expected[name] <= min(aim, expected[first]) / 2), safest)
        return list(dict.fromkeys([first, second]))

    def _passes_check(self, trial: Trial) -> bool:
        task = self.task
        variants = {BASELINE: {}, trial.name: {"quantization": as_setting(trial.assignment)}}
        seeds = range(_FIRST_FRESH_SEED, _FIRST_FRESH_SEED + task.check_seeds)
        comparison = until_decided(
            [task.candidate(name, seed, each) for seed in seeds for name, each in variants.items()],
            task.out / CHECK,
            lambda candidates, folder: self._run(candidates, folder, task.check_seeds),
            FIRST_LOOK,
            self._tell,
            is_open=lambda result: result.is_open and result.is_within is None,
            baseline=BASELINE,
            tolerance=task.tolerance,
        )
        if comparison.baseline.variant.diverged:
            raise Diverged("The baseline diverged on a new seed. Lower its rate, and choose another --out.")
        own = [each for each in comparison.results if each.variant.example.name == trial.name]
        trial.check = max(own, key=lambda each: each.gap.pairs if each.gap else 0)
        ours, theirs = trial.check.cost(MODEL_MEMORY), comparison.baseline.cost(MODEL_MEMORY)
        trial.measured_memory = ours / theirs if ours and theirs else None
        trial.saves_nothing = isinstance(task.costs, ModelMemory) and (trial.measured_memory or 0) >= 1
        return trial.check.is_within is True and not trial.saves_nothing
