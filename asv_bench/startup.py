"""Start-up, each sample in a new interpreter."""

from .workloads import FIRST_GRADIENT_SCRIPT


def timeraw_import() -> str:
    return "import backendops"


def timeraw_first_gradient() -> str:
    return FIRST_GRADIENT_SCRIPT
