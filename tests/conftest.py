import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import transformers
from playwright.sync_api import sync_playwright

from checkpoints import save_llama

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
# A shell starts background jobs with Ctrl-C ignored, which the programs under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="also run the slow checks")


def pytest_configure(config):
    config.addinivalue_line("markers", "large: slow, and run only with --large")


def pytest_runtest_setup(item):
    if item.get_closest_marker("large") and not item.config.getoption("--large"):
        pytest.skip("needs --large")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small random Llama with a byte tokenizer and a chat template. Tests must not change it."""
    return save_llama(tmp_path_factory.mktemp("tiny"), max_position_embeddings=1024)


@pytest.fixture
def folder(tmp_path):
    """The same model, for a test to change."""
    return save_llama(tmp_path / "model", max_position_embeddings=1024)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    assert program, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="session")
def built():
    """The file of each Rust library and example. With the features that the package was built with, little is left to compile."""
    build = ["cargo", "build", "--quiet", "--locked", "--release", "--workspace", "--all-features", "--examples"]
    done = subprocess.run(
        [*build, "--message-format=json"], cwd=Path(__file__).parent, stdout=subprocess.PIPE, check=True
    )
    reports = map(json.loads, done.stdout.splitlines())
    return {report["target"]["name"]: Path(report["filenames"][0]) for report in reports if "filenames" in report}
