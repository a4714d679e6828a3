"""Test one GPU, time GPT-2 on it, and write it all into one file. With no GPU, rehearse that on the CPU."""

import argparse
import contextlib
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_report import page, parts, schedule
from benchmarks.gpu_report.jobs import RUNNING, Job

SECONDS = 440  # which leaves some of 8 minutes to install the bundle


class Report:
    def __init__(self, out: Path, scratch: Path) -> None:
        self._out, self._scratch, self._began = out, scratch, time.monotonic()
        self._machine = Job("machine", ["-m", f"{__package__}.machine"], parts.variables(scratch), scratch)
        self._tests: Job | None = None
        self._runs: page.Runs = {}
        self._fates: dict[str, str | None] = {}
        self._saved = self._began

    def make(self, seconds: float) -> str:
        """Run all parts within `seconds`, and return a sentence on how it went."""
        self._machine.start()
        schedule.wait(self._machine, "gpu", self._began + seconds / 4)
        if self._machine.fate:
            return f"Nothing was run, since PyTorch could not be asked for a GPU ({self._machine.fate})."
        gpu, gpu_gib = map(self._machine.found.get, ("gpu", "gpu_gib"))
        print(
            f"Testing and timing {gpu}." if gpu else "No GPU can be used, so this is a rehearsal.", flush=True
        )
        self._tests = parts.tests_job(bool(gpu), self._scratch)
        self._runs = parts.run_jobs(gpu_gib, self._scratch)
        runs = list(self._runs.values())
        schedule.run_all(self._tests, runs, parts.SLOTS, self._began + seconds, self._note_progress)
        timed = sum(not job.fate for job in runs)
        return f"Finished in {time.monotonic() - self._began:.0f} s, with {timed} of {len(runs)} runs timed."

    def save(self, status: str) -> None:
        partial = self._out.with_name(f".{self._out.name}.partial")
        partial.write_text(page.render(self._machine, self._tests, self._runs, status), encoding="utf-8")
        partial.replace(self._out)
        self._saved = time.monotonic()

    def _note_progress(self) -> None:
        fates = {job.name: job.fate for job in (self._tests, *self._runs.values()) if job and job.starts}
        changed = [name for name, fate in fates.items() if self._fates.get(name, "") != fate]
        seconds = time.monotonic() - self._began
        if changed or time.monotonic() - self._saved > 5:
            self.save(f"**Unfinished:** this is what was known after {seconds:.0f} s.")
        for name in changed:
            news = "started" if fates[name] == RUNNING else fates[name] or "done"
            print(f"{seconds:4.0f} s  {name}: {news}", flush=True)
        self._fates = fates


def main() -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    parser.add_argument(
        "--seconds", type=int, default=SECONDS, help="the most it takes; default: %(default)s"
    )
    arguments = parser.parse_args()
    if arguments.seconds < 1:
        parser.error("--seconds must be positive")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gpu-report-", ignore_cleanup_errors=True) as scratch:
        report, status, code = Report(arguments.out, Path(scratch)), "**Interrupted.**", 130
        try:
            report.save("**Unfinished:** it has only just begun.")
        except (OSError, ValueError) as error:
            parser.exit(2, f"{arguments.out} cannot be written: {getattr(error, 'strerror', error)}.\n")
        with contextlib.suppress(KeyboardInterrupt):
            status, code = report.make(arguments.seconds), 0
        report.save(status)
    print(f"{status} The report is in {arguments.out}.")
    return code


if __name__ == "__main__":
    sys.exit(main())
