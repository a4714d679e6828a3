import logging

import pytest


@pytest.fixture(autouse=True)
def _as_in_a_plain_script(monkeypatch):
    """pytest sets up logging, so Python would not fall back on printing the notices."""
    monkeypatch.setattr(logging.getLogger("logging_hooks"), "handlers", [logging.lastResort])
