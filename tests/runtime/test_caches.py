"""Caches that are unwritable or shared. A path below a regular file is unwritable even for root."""

import os
import runpy
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path
from threading import Barrier
from types import ModuleType

import numpy as np
import pytest

from groundling import InputError
from groundling.cli.play.session_file import SessionFile
from groundling.data import caches
from groundling.data.activations import MappedChunk, MemmapActivations
from groundling.data.checkpoints import CheckpointFile
from groundling.data.downloads import fetch_file
from groundling.runtime import kernel_cache

VARIABLES = ("GROUNDLING_CACHE", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "MPLCONFIGDIR", "HF_HOME")


@pytest.fixture
def fallback_root(tmp_path, monkeypatch):
    """Make the home directory unwritable, and return the expected cache root."""
    (tmp_path / "file").touch()
    for name in VARIABLES:
        monkeypatch.setenv(name, "")
    monkeypatch.setenv("HOME", str(tmp_path / "file" / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"groundling-{os.geteuid()}"


def test_unwritable_home_falls_back_to_a_private_directory(fallback_root):
    assert caches.create_cache_directory("training") == fallback_root / "training"
    assert fallback_root.stat().st_mode & 0o777 == 0o700
    CheckpointFile("run").write(b"state")
    assert CheckpointFile("run").read() == b"state"


def test_absent_home_creates_nothing_in_the_working_directory(fallback_root, working_directory, monkeypatch):
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert caches.create_cache_directory("training") == fallback_root / "training"
    assert not Path("~").exists()


@pytest.mark.parametrize("kind", ["world-writable", "symbolic link"])
def test_fallback_directory_that_is_not_private_is_not_used(fallback_root, tmp_path, kind):
    if kind == "symbolic link":
        fallback_root.symlink_to(tmp_path)
    else:
        fallback_root.mkdir()
        fallback_root.chmod(0o777)
    try:
        root = caches.create_cache_directory()
        assert root != fallback_root and root.stat().st_mode & 0o777 == 0o700
    finally:
        caches._create_process_directory().cleanup()
        caches._create_process_directory.cache_clear()


def test_library_caches_move_only_when_home_is_unwritable(fallback_root, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("HOME", str(tmp_path))
        caches.redirect_library_caches()
        assert (os.environ["MPLCONFIGDIR"], os.environ["HF_HOME"]) == ("", "")
    caches.redirect_library_caches()
    assert Path(os.environ["MPLCONFIGDIR"]) == fallback_root / "matplotlib"
    assert Path(os.environ["HF_HOME"]) == fallback_root / "huggingface"


def test_read_only_cache_serves_earlier_downloads(tmp_path, monkeypatch):
    monkeypatch.setenv("GROUNDLING_CACHE", str(tmp_path))
    monkeypatch.setattr(caches, "_is_writable", lambda _: False)
    checksum = sha256(b"data").hexdigest()
    (tmp_path / checksum).write_bytes(b"data")
    assert fetch_file("set/file", "unreachable://", checksum) == tmp_path / checksum


@pytest.fixture
def load_kernel(tmp_path, monkeypatch):
    """Each call defines the kernel anew, as another process would."""
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    (path := tmp_path / "package" / "kernel.py").parent.mkdir()

    def load(expression="x + 1"):
        path.write_text(f"from groundling.runtime.jit import jit\n@jit\ndef f(x): return {expression}")
        return runpy.run_path(str(path), run_name=__name__)["f"]

    return load


def test_read_only_install_caches_kernels_elsewhere(fallback_root, tmp_path, load_kernel):
    (tmp_path / "package" / "__pycache__").touch()
    first, second = load_kernel(), load_kernel()
    assert (first(1), second(1)) == (2, 2)
    assert sum(second.stats.cache_hits.values()) == 1
    assert Path(second.stats.cache_path).parent == fallback_root / "kernels"


def test_kernels_run_with_no_writable_directory(fallback_root, tmp_path, load_kernel, monkeypatch):
    (tmp_path / "package" / "__pycache__").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "file"))
    assert load_kernel()(1) == 2


def test_concurrently_saved_signatures_keep_their_own_code(load_kernel, monkeypatch):
    first, second = load_kernel(), load_kernel()
    write_index = kernel_cache._ContentAddressedFiles._save_index

    def save_other_signature_first(files, overloads):
        monkeypatch.setattr(kernel_cache._ContentAddressedFiles, "_save_index", write_index)
        write_index(files, {})
        assert second(0.5) == 1.5
        write_index(files, overloads)

    monkeypatch.setattr(kernel_cache._ContentAddressedFiles, "_save_index", save_other_signature_first)
    assert first(1) == 2
    third = load_kernel()
    assert [repr(third(1)), repr(third(0.5))] == ["2", "1.5"]


def test_failed_save_never_revives_code_of_an_earlier_source(tmp_path, load_kernel, monkeypatch):
    assert load_kernel("x + 1")(1) == 2
    replacing = kernel_cache.replace_file
    with monkeypatch.context() as patch:
        unwritable = tmp_path / "package" / "kernel.py" / "file"
        patch.setattr(
            kernel_cache,
            "replace_file",
            lambda path: replacing(unwritable if path.suffix == ".nbc" else path),
        )
        assert load_kernel("x + 20")(1) == 21
    assert load_kernel("x + 20")(1) == 21
    assert len([*tmp_path.rglob("*.nbc")]) == 1


@pytest.mark.parametrize("expression", ["callee(x) + OFFSET", "helpers.callee(x) + helpers.OFFSET"])
def test_kernel_is_recompiled_when_another_file_changes(tmp_path, load_kernel, monkeypatch, expression):
    def run_kernel(callee_expression="x * SCALE", scale=2, offset=0):
        (path := tmp_path / "helpers.py").write_text(
            f"from groundling.runtime.jit import jit_inline\nSCALE, OFFSET = {scale}, {offset}\n"
            f"@jit_inline\ndef callee(x): return {callee_expression}"
        )
        helpers = ModuleType("groundling.helpers")
        exec(compile(path.read_text(), path, "exec"), vars(helpers))
        monkeypatch.setitem(sys.modules, helpers.__name__, helpers)
        kernel = load_kernel(expression)
        kernel.py_func.__globals__.update(helpers=helpers, callee=helpers.callee, OFFSET=helpers.OFFSET)
        return kernel(5), sum(kernel.stats.cache_hits.values())

    assert [run_kernel(), run_kernel()] == [(10, 0), (10, 1)]
    assert run_kernel(offset=1) == (11, 0)
    assert run_kernel(scale=3, offset=1) == (16, 0)
    assert run_kernel("x + SCALE", scale=3, offset=1) == (9, 0)


def test_activations_stay_readable_after_another_run_evicts_them(tmp_path):
    values = np.arange(24, dtype=np.float32).reshape(3, 4, 2, 1)
    with (path := tmp_path / "chunk.npy").open("wb") as file:
        MappedChunk.write_array(values, file)
    assert np.array_equal(np.load(path), values)
    with path.open("rb") as file:
        stored = MemmapActivations([MappedChunk(file)] * 2)
    path.unlink()
    assert np.array_equal(stored.read_block(range(1, 3)), np.concatenate([values[1:], values[1:]], axis=1))


def test_only_one_of_two_concurrent_pages_saves_the_work_file(tmp_path):
    def save(path, barrier, text):
        work = SessionFile(path, "follow", [])
        barrier.wait()
        try:
            work.save_rows([{"text": text}])
        except InputError:
            return None
        return text

    for index in range(5):
        path, barrier = tmp_path / f"{index}.jsonl", Barrier(2)
        with ThreadPoolExecutor(2) as executor:
            [saved] = filter(None, executor.map(save, [path] * 2, [barrier] * 2, ["first", "second"]))
        assert saved in path.read_text()
    assert len([*tmp_path.iterdir()]) == 5
