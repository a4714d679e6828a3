"""A pytest plugin that tells each test's outcome at once. pytest's own summary is lost if time runs out.

xdist calls these hooks in a worker and then again in its controller, which tells the same.
"""

import pytest

from llm_quant.launcher.findings import tell

REHEARSED = 3


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--rehearse", action="store_true", help=f"run only {REHEARSED} of the tests")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("--rehearse"):
        del items[REHEARSED:]
    tell({"collected": len(items)})


def pytest_runtest_logstart(nodeid: str) -> None:
    tell({nodeid: ["unfinished", ""]})


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        tell({report.nodeid: [report.outcome, report.longreprtext if report.failed else ""]})


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        tell({report.nodeid: ["not importable", report.longreprtext]})
