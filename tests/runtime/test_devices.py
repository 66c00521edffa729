"""A search's result does not depend on the number of devices or on their memory."""

import os

import pandas as pd
from chunked_search import FORMULA, assert_same_selection, use_small_chunks
from helpers import total
from subprocesses import run_python

import jaxsel
from jaxsel.runtime import devices
from jaxsel.search.exhaustive.job import SearchJob


def test_an_out_of_memory_error_halves_the_batch_size(table, monkeypatch):
    use_small_chunks(monkeypatch)
    expected = jaxsel.dredge(FORMULA, table)
    reduce_blocks = SearchJob.reduce_blocks

    def reduce_blocks_with_memory_limit(self, *arguments):
        for accumulator in reduce_blocks(self, *arguments):
            yield accumulator
            if devices.scale_batch_size(1024) > 256:
                raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(devices, "_out_of_memory_count", 0)
    monkeypatch.setattr(devices, "_get_device_memory_bytes", lambda: 2**36)
    monkeypatch.setattr(SearchJob, "reduce_blocks", reduce_blocks_with_memory_limit)
    assert_same_selection(jaxsel.dredge(FORMULA, table), expected)
    assert devices.scale_batch_size(1024) == 256


def test_four_devices_give_the_same_result_as_one(table, tmp_path, monkeypatch):
    use_small_chunks(monkeypatch)
    formula = f"y ~ {total(10)}"
    table.to_pickle(tmp_path / "table.pickle")
    code = f"""
import pandas, pytest, jaxsel
from chunked_search import use_small_chunks
from jaxsel.fitting import planner
from jaxsel.runtime import backend
use_small_chunks(pytest.MonkeyPatch(), depth=4)
planner.COMPILE_ABOVE = -1
pandas.to_pickle(jaxsel.dredge({formula!r}, pandas.read_pickle("table.pickle")), "selection.pickle")
print(len({{device for kernel, device, *_ in backend._executables}}))
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    used_device_count = int(run_python(code, cwd=tmp_path, env=environment))
    assert used_device_count == 4
    assert_same_selection(pd.read_pickle(tmp_path / "selection.pickle"), jaxsel.dredge(formula, table))
