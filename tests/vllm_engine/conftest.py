"""These tests need vLLM, which `.ci/check-engine vllm` installs."""

import contextlib
import os
from pathlib import Path

import offline  # noqa: F401
import pytest

# For the processes that an engine starts.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, (str(Path(__file__).parent), os.getenv("PYTHONPATH")))
)


@pytest.fixture
def engine():
    """Starts an engine on the CPU, by default with Foveal and with chunks of 48 tokens."""
    from cpu_engine import running

    with contextlib.ExitStack() as stack:
        yield lambda model, **options: stack.enter_context(running(model, **options))
