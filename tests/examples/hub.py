"""Helpers for tests of pretrained models."""

import pytest

from tests.training.run import run_python


def download_or_skip(download, *arguments):
    try:
        return download(*arguments)
    except OSError as error:
        pytest.skip(f"cannot download {arguments[0]}: {error}")


def run_without_torch(module, *arguments):
    """Run an example's `main` in a process that cannot import PyTorch."""
    program = f"import sys; sys.modules['torch'] = None; import {module}; {module}.main()"
    return run_python("-c", program, *arguments, HF_HUB_DISABLE_PROGRESS_BARS="1")
