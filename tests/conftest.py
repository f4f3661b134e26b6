import os
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared"


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch):
    """No test sees the developer's settings, keys or database."""
    for name in list(os.environ):
        if name.startswith(("WAYPOST_", "LANGSMITH_", "LANGCHAIN_", "OTEL_")) or name.endswith("_API_KEY"):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shared_data():
    if not (SHARED / "data").is_dir():
        pytest.skip("needs the public test data in ../shared/data")
    return SHARED / "data"


@pytest.fixture(scope="session")
def local_model():
    """The base URL of a real, tiny model named smollm2."""
    if not (url := os.environ.get("LOCAL_MODEL_URL")):
        pytest.skip("needs a local model: run ../shared/local-model/serve and set LOCAL_MODEL_URL")
    return url


@pytest.fixture
def db(tmp_path):
    """The address of an empty database."""
    return str(tmp_path / "waypost.db")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    return _no_skips_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return _no_skips_in_ci(report)


def _no_skips_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"A skip is a failure in CI: {report.longrepr}"
    return report
