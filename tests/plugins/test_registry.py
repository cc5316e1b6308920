import asyncio
import importlib
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

import backendops as bo
from backendops.backend.numpy_backend import NumpyBackend
from tests.plugins.distributions import VALID_PLUGIN, run_python, site_fixture  # noqa: F401

BROKEN_PLUGIN = "raise OSError('libfast.so is missing')"


def get_load_error(name=None):
    with pytest.raises(bo.BackendError) as info:
        bo.get_backend(name)
    return str(info.value)


def test_listing_imports_no_plugin(site):
    site.install("acme-fast", "Fast")
    modules = "acme_fast", "backendops.cpu", "backendops.gpu", "backendops.testing", "cupy"
    code = f"""
import sys, backendops as bo
print({{"cpu", "fast", "gpu", "numpy"}} <= set(bo.list_backends()))
print([name for name in {modules} if name in sys.modules])
"""
    assert run_python("-c", code).stdout.splitlines() == ["True", "[]"]


@pytest.mark.parametrize(
    ("setting", "module"),
    [
        (None, "backendops.cpu.backend"),
        ("", "backendops.cpu.backend"),
        ("  ", "backendops.cpu.backend"),
        (" FAST ", "acme_fast"),
        ("broken, missing ,Fast,numpy", "acme_fast"),
    ],
)
def test_environment_variable_selects_backend(site, monkeypatch, setting, module):
    site.install("acme-fast", "fast")
    site.install("acme-broken", "broken", BROKEN_PLUGIN)
    if setting is not None:
        monkeypatch.setenv("BACKENDOPS_BACKEND", setting)
    assert type(bo.get_backend()).__module__ == module


def test_a_single_name_does_not_fall_back(site, monkeypatch):
    site.install("acme-broken", "broken", BROKEN_PLUGIN)
    monkeypatch.setenv("BACKENDOPS_BACKEND", "broken")
    message = get_load_error()
    assert "OSError: libfast.so is missing" in message
    assert "BACKENDOPS_BACKEND=broken" in message


def test_preference_list_reports_every_load_error(site):
    site.install("acme-broken", "broken", BROKEN_PLUGIN)
    message = get_load_error("broken,missing")
    assert "libfast.so is missing" in message
    assert "'missing'" in message


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (BROKEN_PLUGIN, "OSError: libfast.so is missing"),
        ("import no_such_library", "No module named 'no_such_library'"),
        ("def (", "SyntaxError"),
        ("raise SystemExit('no licence')", "no licence"),
        ("", "has no attribute 'Plugin'"),
        (VALID_PLUGIN + "        def __init__(self): raise ValueError('no device')", "no device"),
        ("class Plugin: pass", "acme_bad:Plugin"),
        (VALID_PLUGIN + "    Plugin = Plugin()", "backendops.Backend"),
        (
            """
            import backendops
            class Plugin(backendops.Backend):
                _addmm_batch = _gemm = _mul = _add_layernorm = print
            """,
            "_add_layernorm_grad, _mul_mul_add",
        ),
    ],
    ids=["raises", "import", "syntax", "exits", "absent", "init", "class", "instance", "hooks"],
)
def test_broken_plugin_reports_its_error_and_other_backends_load(site, source, cause):
    site.install("acme-bad", "bad", source)
    site.install("acme-fast", "fast")
    message = get_load_error("bad")
    assert "'bad'" in message
    assert cause in message
    assert bo.get_backend("fast").mul(2, 3) == 6
    assert "bad" in bo.list_backends()


def test_traceback_includes_plugin_frames(site, monkeypatch):
    site.install("acme-broken", "broken", BROKEN_PLUGIN)
    monkeypatch.setenv("BACKENDOPS_BACKEND", "broken")
    with pytest.raises(bo.BackendError) as info:
        bo.get_backend()
    assert 'acme_broken.py", line 1' in "".join(traceback.format_exception(info.value))


def test_unknown_name_lists_installed_backends():
    with pytest.raises(bo.BackendError, match=r"'cpy'.*cpu, gpu.*numpy"):
        bo.get_backend("cpy")


@pytest.mark.parametrize("name", ["cpu", "CPU"])
def test_a_plugin_cannot_replace_a_built_in(site, name):
    site.install("acme-duplicate", name)
    message = get_load_error()
    assert "acme-duplicate 1.2" in message
    assert f"backendops {bo.__version__}" in message
    assert bo.get_backend("numpy").mul(2, 3) == 6
    assert "acme_duplicate" not in sys.modules


def test_duplicate_sys_path_entry_is_not_a_name_conflict(site, monkeypatch):
    site.install("acme-fast", "fast")
    monkeypatch.syspath_prepend(site.directory)
    assert type(bo.get_backend("fast")).__module__ == "acme_fast"


@pytest.mark.parametrize(
    "text", [b"[console_scripts]\ntool = not valid!\n", b"[gui]\nno equals sign\n", b"[\xff\xfe]"]
)
def test_invalid_entry_points_of_other_groups_are_ignored(site, text):
    site.install("acme-other", "other")
    (site.directory / "acme_other-1.2.dist-info/entry_points.txt").write_bytes(text)
    assert bo.get_backend().add(1, 2) == 3
    assert "cpu" in bo.list_backends()


def test_invalid_plugin_entry_point_is_reported(site):
    site.install("acme-fast", "fast")
    (site.directory / "acme_fast-1.2.dist-info/entry_points.txt").write_text(
        "[backendops.backends]\nfast acme_fast:Plugin\n"
    )
    assert bo.get_backend("cpu").add(1, 2) == 3
    message = get_load_error("fast")
    assert "acme-fast" in message
    assert "entry point" in message


def test_concurrent_loads_return_one_instance(site):
    site.install("acme-slow", "slow", VALID_PLUGIN + "        def __init__(self): barrier.wait()")
    importlib.import_module("acme_slow").barrier = threading.Barrier(4, timeout=300)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(bo.get_backend, ["slow"] * 4))) == 1


@pytest.mark.parametrize("invalid", [NumpyBackend, None, 3])
def test_use_backend_requires_a_name_or_an_instance(invalid):
    with pytest.raises(TypeError, match=r"\bbackend\b"), bo.use_backend(invalid):
        pass


def test_use_backend_nests_and_unwinds_on_error():
    instance = NumpyBackend()
    with bo.use_backend("numpy") as outer:
        with pytest.raises(KeyError), bo.use_backend(instance):
            assert bo.get_backend() is instance
            raise KeyError
        assert bo.get_backend() is outer is bo.get_backend("NumPy")


def test_use_backend_is_local_to_a_thread():
    instance = NumpyBackend()
    with ThreadPoolExecutor(1) as pool:
        before = pool.submit(bo.get_backend).result()
        with bo.use_backend(instance):
            assert pool.submit(bo.get_backend).result() is before


def test_use_backend_is_local_to_a_task():
    async def is_task_local(barrier):
        with bo.use_backend(NumpyBackend()) as instance:
            await barrier.wait()
            current = bo.get_backend()
            await barrier.wait()
        return current is instance

    async def run_two_tasks():
        barrier = asyncio.Barrier(2)
        return await asyncio.gather(is_task_local(barrier), is_task_local(barrier))

    assert asyncio.run(run_two_tasks()) == [True, True]
