"""Merging runs into the committed results, and the pages that are generated from them."""

import shutil
import sys
from xml.etree import ElementTree

import pytest

from peer_bench import BACKENDOPS, ROOT, pages, published, report
from peer_bench.results import GroupResult, ResultRow, Results
from peer_bench.thresholds import Threshold, compute_speedup

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="peer_bench requires Linux")

LIMITS = {"2": {"flops": 1e11, "copy": {"32768": 1e11, "536870912": 1e10}}}
PAGES = "README.md", "docs/performance.md", "docs/results.md"


def make_results(groups, commit="abc", processor="Chip (model 1)", **settings):
    machine = {"cores": 2, "processor": processor, "system": "Linux", "python": "3"}
    libraries = {BACKENDOPS: {"version": "1.2"}, "torch": {"version": "3.4"}}
    libraries[BACKENDOPS]["instruction set"] = "avx2"
    machine["settings"] = settings
    results = Results("python -m peer_bench", "2030-01-01", "cpu", machine, libraries, LIMITS)
    results.commit = commit
    for name, rows in groups.items():
        evaluations = [Threshold(kind, 2).evaluate(rows, LIMITS) for kind in ("floor", "mean")]
        results.groups.append(GroupResult(name, name.split("-")[0], name, rows, evaluations))
    return results


def make_lora_group(precision, seconds):
    values = {BACKENDOPS: seconds, "stock": 8.0, "tuned": 4.0}
    name = "Step through accelerate" + ", int8" * (precision == "int8")
    row = ResultRow(name, 2, values, precision=precision, metric="cosine")
    row.errors = {BACKENDOPS: 0.99}
    row.peak_bytes = {BACKENDOPS: 1 << 20, "stock": 5 << 20, "tuned": 3 << 20}
    return {f"lora-135m-{precision}": [row]}


def read_text(path):
    return " ".join(path.read_text().split())


@pytest.fixture
def publish(tmp_path):
    """Return a function that runs the `docs` command on its arguments, in `tmp_path`."""
    pytest.importorskip("matplotlib")
    from argparse import ArgumentParser

    from peer_bench.__main__ import run_docs_command

    (tmp_path / "docs").mkdir()
    for name in PAGES:
        shutil.copy(ROOT / name, tmp_path / name)

    def run_command(*runs):
        paths = [tmp_path / f"run{index}.json" for index in range(len(runs))]
        for results, path in zip(runs, paths, strict=True):
            results.save(path)
        arguments = [*paths, "--docs-directory", tmp_path / "docs"]
        run_docs_command(ArgumentParser(), [*map(str, arguments)])

    return run_command


def test_jobs_reach_the_page_the_readme_and_the_chart(publish, tmp_path):
    publish(make_results(make_lora_group("float32", 5.0) | make_lora_group("int8", 1.0)))
    text = read_text(tmp_path / "docs/performance.md")
    assert "--> Chip (model 1): 2 cores on 2030-01-01, at commit abc. | Job |" in text
    assert (
        "| Step | stock transformers | float32 | 8 s | 5 MiB | | | |"
        " | | tuned transformers | float32 | 4 s | 3 MiB | | | |"
        " | | **accelerate** | float32 | 5 s | 1 MiB | cosine 0.99000 | 1.60x | **0.80x, slower** |"
        " | | **accelerate** | int8 | 1 s | 1 MiB | cosine 0.99000 | 8.00x | 4.00x |"
        " <!-- /generated -->"
    ) in text
    assert "<!-- generated:ops --> <!-- /generated -->" in text
    assert "| Step | 1.60x | 8.00x |" in read_text(tmp_path / "README.md")
    labels = "\n".join(ElementTree.parse(tmp_path / "docs/speedups.svg").getroot().itertext())
    expected = "4.00x", "tuned transformers in float32: 4 s, ours 1 s; 8.0x stock", "commit abc"
    assert [x for x in expected if x not in labels] == []


def test_ops_are_summarized_and_listed(publish, tmp_path):
    row = ResultRow("first gradient", 2, {BACKENDOPS: 5e-3, "torch": 4e-3})
    publish(make_results({"startup": [row]}))
    summary = read_text(tmp_path / "docs/performance.md")
    assert "| startup | 0.80x | 0.80x PyTorch | 1 of 1 |" in summary
    tables = read_text(tmp_path / "docs/results.md")
    assert "| first gradient | 5 ms | **4 ms** | 0.80x |" in tables
    assert "PyTorch 3.4" in tables


def test_sweep_is_summarized_by_interface_without_its_thresholds(publish, tmp_path):
    names = ["mul 4x4", "mul 4x4 graph f+b", "mul 4x4 torch"] * 100
    rows = [ResultRow(x, 2, {BACKENDOPS: 1 + i % 3, "torch": 2}) for i, x in enumerate(names)]
    publish(make_results({"sweep": rows}))
    assert (
        "| Backend | 2.00x | 2.00x PyTorch | 0 of 100 |"
        " | graph | 1.00x | 1.00x PyTorch | 0 of 100 |"
        " | backendops.torch | 0.67x | 0.67x PyTorch | 100 of 100 |"
    ) in read_text(tmp_path / "docs/performance.md")
    assert "(miss)" not in read_text(tmp_path / "docs/results.md")


def test_a_run_replaces_only_its_own_groups_on_its_own_processor(tmp_path):
    sweep = {"sweep": []}
    for results in (
        make_results(make_lora_group("float32", 2.0) | make_lora_group("int8", 1.0), "first"),
        make_results(make_lora_group("int8", 3.0), "other", "Other chip"),
        make_results(make_lora_group("int8", 0.7), "replaced"),
        make_results(make_lora_group("int8", 0.5), "second"),
        make_results(sweep, "native"),
        make_results(sweep, "avx2", BACKENDOPS_CPU_ISA="avx2"),
    ):
        published.merge_run(tmp_path, results)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["chip-model-1.json", "other-chip.json"]
    assert [
        [(run.commit, [row.values[BACKENDOPS] for row in run.rows]) for run in runs]
        for runs in published.load_processors(tmp_path)
    ] == [[("first", [2.0]), ("second", [0.5]), ("native", []), ("avx2", [])], [("other", [3.0])]]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda x: setattr(x, "for_tuning", True), "only for tuning"),
        (lambda x: setattr(x, "backend", "gpu"), "expected 'cpu'"),
        (lambda x: x.groups[0].rows.clear(), "0 of the 1 cases"),
        (lambda x: x.machine["settings"].update(BACKENDOPS_CPU_ISA="avx2"), "only a sweep"),
    ],
)
def test_unpublishable_run_is_rejected_before_writing(publish, tmp_path, corrupt, message):
    valid, invalid = (make_results(make_lora_group("int8", 1.0)) for _ in range(2))
    corrupt(invalid)
    with pytest.raises(ValueError, match=message):
        publish(valid, invalid)
    assert [x for x in PAGES if read_text(tmp_path / x) != read_text(ROOT / x)] == []
    assert not (tmp_path / "docs/results").exists()


def test_json_with_unknown_fields_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text('{"groups": [], "unknown": 1}')
    with pytest.raises(ValueError, match="is not a peer_bench results file"):
        published.load_publishable(tmp_path / "run.json")


def test_unknown_region_raises_before_writing(tmp_path):
    page, text = tmp_path / "page.md", "<!-- generated:ops -->earlier ops<!-- /generated -->"
    page.write_text(text)
    with pytest.raises(ValueError, match="ops"):
        report.rewrite_regions(page, {"fine-tuning": "new"})
    assert page.read_text() == text


def test_pages_and_chart_agree_with_the_committed_results():
    processors = published.load_processors(ROOT / "docs/results")
    for name, regions in pages.format_pages(processors).items():
        page = (ROOT / "docs" / name).read_text()
        for region, text in regions.items():
            assert f"<!-- generated:{region} -->\n\n{text}\n\n<!-- /generated -->" in page
    labels = {*ElementTree.parse(ROOT / "docs/speedups.svg").getroot().itertext()}
    rows = pages.list_model_rows(pages.select_headline_runs(processors))
    assert {f"{compute_speedup(row):.2f}x" for row in rows} <= labels
