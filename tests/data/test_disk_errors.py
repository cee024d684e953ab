"""Writes that fail for lack of space. A file size limit makes the kernel reject them, as a full disk does."""

import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch

import groundling
from groundling.core import model_store
from groundling.data.checkpoints import CheckpointFile
from groundling.data.disk_errors import DiskFullError
from groundling.data.safe_writes import replace_directory
from groundling.nn.pretrained import compute_cached_vectors
from groundling.worlds import shapes

LIMIT_BYTES = 2_000


@contextmanager
def limit_file_size(byte_count=LIMIT_BYTES):
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".json", ".jsonl", ".parquet"])
def test_failed_write_names_the_output_and_preserves_the_existing_file(tmp_path, suffix):
    path = tmp_path / f"out{suffix}"
    rng = Random(0)
    groundling.write([{"text": "earlier"}], path)
    expected = read_tree(tmp_path)
    rows = [{"text": rng.randbytes(20).hex()} for _ in range(500)]
    with pytest.raises(DiskFullError) as error_info, limit_file_size():
        groundling.write(rows, path, force=True)
    assert str(error_info.value) == f"{path}: File too large; free some space, or write to another disk"
    assert read_tree(tmp_path) == expected


@pytest.mark.parametrize("has_previous_model", [True, False])
def test_failed_save_names_the_model_file_and_preserves_the_directory(tmp_path, has_previous_model):
    def save_weights(size):
        model = model_store.SavedModel(
            "follow", {"method": "rules"}, {"size": size}, {"weights": np.zeros(size)}
        )
        model_store.save_model(model, tmp_path / "model")

    if has_previous_model:
        save_weights(1)
    expected = read_tree(tmp_path)
    with pytest.raises(DiskFullError, match=r"model/arrays-\w+\.safetensors: "), limit_file_size():
        save_weights(LIMIT_BYTES)
    assert read_tree(tmp_path) == expected


def test_error_from_native_code_names_the_directory(tmp_path):
    from safetensors.numpy import save_file

    (path := tmp_path / "exported").mkdir()
    (path / "weights").write_text("earlier")
    expected = read_tree(tmp_path)
    with pytest.raises(DiskFullError) as error_info, limit_file_size(), replace_directory(path) as directory:
        save_file({"weights": np.zeros(LIMIT_BYTES)}, directory / "weights")
    assert error_info.value.filename == str(path)
    assert read_tree(tmp_path) == expected


def test_failed_activation_write_names_and_removes_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("GROUNDLING_CACHE", str(tmp_path))
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1))
    images = [scene.picture for scene in shapes.scenes(20)]
    explainer = groundling.Explainer(network=network, layer="0", pretrained="colours", encoder="words")
    with pytest.raises(DiskFullError, match=r"activations/\w+\.npy: "), limit_file_size(50_000):
        explainer.fit(images)
    assert [*(tmp_path / "activations").iterdir()] == []


def test_failed_checkpoint_write_preserves_the_previous_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("GROUNDLING_CACHE", str(tmp_path))
    checkpoint = CheckpointFile("run")
    checkpoint.write(b"earlier")
    with limit_file_size():
        checkpoint.write(bytes(2 * LIMIT_BYTES))
    assert checkpoint.read() == b"earlier"
    assert [path.name[-4:] for path in (tmp_path / "training").iterdir()] == ["-run"]


@pytest.mark.parametrize("byte_count", [0, 20_000])
def test_vectors_are_computed_when_their_cache_is_full(tmp_path, monkeypatch, byte_count):
    monkeypatch.setenv("GROUNDLING_CACHE", str(tmp_path))
    keys = [b"%d" % index for index in range(20)]

    def compute_vectors(indices):
        return [np.full(2000, index) for index in indices]

    with limit_file_size(byte_count):
        assert [vector[0] for vector in compute_cached_vectors(keys, compute_vectors, 2, "")] == [*range(20)]
    assert [vector[0] for vector in compute_cached_vectors(keys, compute_vectors, 2, "")] == [*range(20)]


def run_match(directory, row_count, *arguments, **options):
    (directory / "rows.csv").write_text("text,label\ngo up,up\n" + "go up now,\n" * row_count)
    command = [sys.executable, "-m", "groundling", "match", "rows.csv", "--encoder", "words", *arguments]
    result = subprocess.run(command, cwd=directory, stderr=subprocess.PIPE, text=True, **options)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs /dev/full")
@pytest.mark.parametrize("row_count", [2, 2000])
def test_error_names_standard_output(tmp_path, row_count):
    with Path("/dev/full").open("wb") as output:
        message = run_match(tmp_path, row_count, stdout=output)
    assert message.startswith("groundling: standard output: No space left on device")


def test_error_names_the_workbook_without_a_traceback(tmp_path):
    def limit_child_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (LIMIT_BYTES, LIMIT_BYTES))

    message = run_match(tmp_path, 2000, "-o", "out.xlsx", preexec_fn=limit_child_file_size)
    assert message.startswith("groundling: out.xlsx: File too large")
    assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]
