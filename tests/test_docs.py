"""The Python blocks of README.md and of each page in docs/ run, in order, as one script a page."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import backendops as bo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
OPTIONAL = {"torch", "mpi4py", "safetensors", "tokenizers", "huggingface_hub"}

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def extract_script(markdown):
    """The blocks that should run, with every other line blank, so that line numbers agree."""
    lines, fence, runs, previous = [], None, False, ""
    for line in markdown.splitlines():
        match = re.match(r"( *)(```+)\s*(\w*)", line)
        if fence is None and match:
            indent, fence, language = match.groups()
            is_skipped = re.fullmatch(r"\s*<!-- not run: .+ -->\s*", previous)
            runs = language in ("python", "py") and not is_skipped
            lines.append("")
        elif fence is not None and line.strip() == fence:
            fence = None
            lines.append("")
        else:
            lines.append(line.removeprefix(indent) if fence and runs else "")
        previous = line
    assert fence is None, "a block is never closed"
    return "\n".join(lines)


def test_script_takes_the_python_blocks_that_are_not_skipped():
    markdown = """\
text
```python
a = 1
```
```sh
ls
```
<!-- not run: needs a GPU -->
```python
b = 2
```
1. item
   ```python
   c = 3
   ```
"""
    lines = extract_script(markdown).split("\n")
    assert {n: line for n, line in enumerate(lines, 1) if line} == {3: "a = 1", 14: "c = 3"}


@every_page
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples"), prepend=os.pathsep)
    code = extract_script(page.read_text())
    if not code.strip():
        pytest.skip("the page has no Python to run")
    path = tmp_path / f"{page.stem}_md.py"
    path.write_text(code)
    command = [sys.executable, "-W", "error::RuntimeWarning", path]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    missing = re.search(r"ModuleNotFoundError: No module named '(\w+)'", process.stderr)
    if missing and missing[1] in OPTIONAL:
        pytest.skip(f"it ran up to a block that needs {missing[1]}")
    assert process.returncode == 0, process.stderr


@every_page
def test_links_resolve(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor and target.suffix == ".md":
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_api_page_has_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    methods = [name for name in dir(bo.Backend) if not name.startswith("_")]
    assert {*bo.__all__, *methods} - words == set()


def test_the_api_page_gives_the_real_signatures():
    page = (ROOT / "docs/api.md").read_text()
    rows = re.findall(r"(?m)^\| `(bo|be)\.(\w+)(\(.*?\))`", page)
    assert len(rows) > 40
    for owner, name, documented in rows:
        function = getattr(bo if owner == "bo" else bo.Backend, name)
        parameters = [
            each.replace(annotation=each.empty)
            for each in inspect.signature(function).parameters.values()
            if each.name != "self"
        ]
        assert documented == str(inspect.Signature(parameters)).replace("'", '"'), name
