"""A search resumes from its checkpoint file, and rejects a corrupt file or one from a different call."""

import errno
import os
import pickle
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from chunked_search import FORMULA, assert_same_selection, read_checkpoint_header, use_small_chunks
from helpers import REFERENCE, assert_close
from subprocesses import build_python_command

import jaxsel
from jaxsel.search.exhaustive.checkpoint import Checkpoint
from jaxsel.search.exhaustive.job import SearchJob

CHECKPOINT_DIRECTORY = REFERENCE.parent / "checkpoints"
CHUNKS_BEFORE_INTERRUPT = 20


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    use_small_chunks(monkeypatch)


@pytest.fixture
def checkpoint_path(tmp_path):
    return tmp_path / "run.npz"


def run_interrupted_dredge(monkeypatch, table, **options):
    """Run `dredge` with `options`, and raise `KeyboardInterrupt` in it after `CHUNKS_BEFORE_INTERRUPT` chunks."""
    record = Checkpoint.record

    def record_and_interrupt(self, completed_chunk_count, result):
        record(self, completed_chunk_count, result)
        if completed_chunk_count >= CHUNKS_BEFORE_INTERRUPT:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "record", record_and_interrupt)
        jaxsel.dredge(FORMULA, table, **options)


def assert_only_file_is_unchanged(path, expected_content):
    assert path.read_bytes() == expected_content
    assert list(path.parent.iterdir()) == [path]


def test_an_interrupted_run_resumes_on_an_executor_and_is_then_not_recomputed(table, checkpoint_path, monkeypatch):
    expected = jaxsel.dredge(FORMULA, table, keep=50)
    run_interrupted_dredge(monkeypatch, table, keep=50, checkpoint=checkpoint_path)
    assert read_checkpoint_header(checkpoint_path)["done"] == CHUNKS_BEFORE_INTERRUPT

    monkeypatch.undo()  # the planner now prefers a different chunk size from the checkpoint's
    with ThreadPoolExecutor(3) as pool:
        resumed = jaxsel.dredge(FORMULA, table, keep=50, checkpoint=checkpoint_path, executor=pool)
        assert_same_selection(resumed, expected)

    content = checkpoint_path.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(SearchJob, "reduce_blocks", None)
        reloaded = jaxsel.dredge(FORMULA, table, keep=50, checkpoint=checkpoint_path)
    assert_same_selection(reloaded, expected)
    assert_same_selection(reloaded.subset(top=60), expected.subset(top=60))
    assert_only_file_is_unchanged(checkpoint_path, content)


def test_a_run_killed_by_sigkill_resumes(table, tmp_path, checkpoint_path):
    table.to_pickle(tmp_path / "table.pickle")
    code = f"""
import time, pandas, pytest, jaxsel
from chunked_search import FORMULA, use_small_chunks
from jaxsel.runtime.devices import count_cores
from jaxsel.search.exhaustive.job import SearchJob
use_small_chunks(pytest.MonkeyPatch())
reduce_blocks = SearchJob.reduce_blocks

def reduce_blocks_with_delay(*arguments):
    time.sleep(0.1 * count_cores())
    return reduce_blocks(*arguments)

SearchJob.reduce_blocks = reduce_blocks_with_delay
jaxsel.dredge(FORMULA, pandas.read_pickle("table.pickle"), keep=50, checkpoint={checkpoint_path.name!r})
"""

    def has_saved_chunks():
        return checkpoint_path.exists() and read_checkpoint_header(checkpoint_path)["done"] > 0

    with subprocess.Popen(build_python_command(code), cwd=tmp_path) as process:
        while process.poll() is None and not has_saved_chunks():
            time.sleep(0.05)
        process.kill()
    header = read_checkpoint_header(checkpoint_path)
    assert 0 < header["done"] < header["chunks"]
    resumed = jaxsel.dredge(FORMULA, table, keep=50, checkpoint=checkpoint_path)
    assert_same_selection(resumed, jaxsel.dredge(FORMULA, table, keep=50))


def test_a_full_disk_leaves_the_previous_checkpoint_intact(table, checkpoint_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run_interrupted_dredge(monkeypatch, table, checkpoint=checkpoint_path)
    content = checkpoint_path.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(jaxsel.JaxselError, match=r"No space left.*resumes"):
        patch.setattr(os, "fsync", raise_disk_full)
        jaxsel.dredge(FORMULA, table, checkpoint=checkpoint_path)
    assert_only_file_is_unchanged(checkpoint_path, content)
    assert_same_selection(jaxsel.dredge(FORMULA, table, checkpoint=checkpoint_path), jaxsel.dredge(FORMULA, table))


@pytest.mark.parametrize(
    ("get_changed_arguments", "message"),
    [
        (lambda table: {"formula": "y ~ x0 + x2"}, "another formula"),
        (lambda table: {"data": table[1:]}, "another number of rows"),
        (lambda table: {"data": table.assign(y=table["y"] + 1e-6 * (table.index == 77))}, "another data set"),
        (lambda table: {"data": table.assign(x1=table["x1"] * 2)}, "another data set"),
        (lambda table: {"weights": "w"}, "another data set"),
        (lambda table: {"criterion": "BIC"}, "another criterion"),
        (lambda table: {"criterion": jaxsel.CV(seed=1)}, "another criterion setting"),
        (lambda table: {"fixed": "x0"}, "another set of constraints"),
        (lambda table: {"keep": 2}, "another `keep`"),
    ],
)
def test_a_checkpoint_of_a_different_call_is_rejected_and_kept(get_changed_arguments, message, table, checkpoint_path):
    arguments = {"formula": "y ~ x0 + x1", "data": table, "criterion": jaxsel.CV(), "checkpoint": checkpoint_path}
    pd.testing.assert_frame_equal(jaxsel.dredge(**arguments).table, jaxsel.dredge(**arguments).table)
    content = checkpoint_path.read_bytes()
    with pytest.raises(jaxsel.JaxselError, match=f"run.npz was made with {message}"):
        jaxsel.dredge(**arguments | get_changed_arguments(table))
    assert checkpoint_path.read_bytes() == content


def flip_bits(content, offset):
    """Return `content` with three bits of the byte at `offset` inverted."""
    return content[:offset] + bytes([content[offset] ^ 0x15]) + content[offset + 1 :]


def test_a_corrupt_checkpoint_is_kept_and_is_rejected_unless_its_arrays_are_intact(table, checkpoint_path):
    expected = jaxsel.dredge("y ~ x0 + x1", table, checkpoint=checkpoint_path)
    content = checkpoint_path.read_bytes()
    other_formats = [b"", b"y,x\n1,2\n", pickle.dumps(expected.table)]
    truncated = [content[:-1], content[: len(content) // 2]]
    flipped = [flip_bits(content, offset) for offset in range(0, len(content), 41)]
    rejected_count = 0
    for corrupt_content in [*other_formats, *truncated, *flipped]:
        checkpoint_path.write_bytes(corrupt_content)
        try:
            actual = jaxsel.dredge("y ~ x0 + x1", table, checkpoint=checkpoint_path)
            assert_close(actual.table["weight"], expected.table["weight"], 0)
        except jaxsel.JaxselError as error:
            if "run.npz is damaged" in str(error):
                rejected_count += 1
        assert checkpoint_path.read_bytes() == corrupt_content
    assert rejected_count > len(flipped) / 2


@pytest.mark.parametrize("state", ["unfinished", "finished"])
def test_a_version_1_checkpoint_opens(state, tmp_path):
    path = shutil.copy(CHECKPOINT_DIRECTORY / f"version-1-{state}.npz", tmp_path)
    crime = jaxsel.datasets.load("uscrime")
    header = read_checkpoint_header(path)
    assert (header["done"] < header["chunks"]) == (state == "unfinished")
    actual = jaxsel.dredge("y ~ .", crime, keep=20, checkpoint=path)
    assert_same_selection(actual, jaxsel.dredge("y ~ .", crime, keep=20), 1e-10)


def test_averages_of_collinear_columns_do_not_depend_on_the_stored_basis(checkpoint_path):
    x = np.linspace(1990, 2020, 40)
    data = {"x": x, "y": np.sin(x)}
    formula = "y ~ x + I(x^2) + I(x^3)"
    expected = jaxsel.dredge(formula, data, checkpoint=checkpoint_path).average().predict()

    arrays = dict(np.load(checkpoint_path))
    signs = np.array([1, -1, 1, -1])
    arrays |= {
        "basis": signs[:, None] * arrays["basis"],
        "mean": signs * arrays["mean"],
        "cov": np.outer(signs, signs) * arrays["cov"],
    }
    np.savez(checkpoint_path, **arrays)
    assert_close(jaxsel.dredge(formula, data, checkpoint=checkpoint_path).average().predict(), expected, 1e-6)
