"""The persistent cache of compiled kernels."""

import pytest
from subprocesses import run_python


@pytest.mark.parametrize("preamble", ["", "import jax"])
def test_the_disk_cache_stores_compiled_kernels(preamble, tmp_path):
    run_python(f"""{preamble}
import jaxsel, jaxsel.fitting.planner
jaxsel.fitting.planner.COMPILE_ABOVE = -1
jaxsel.enable_disk_cache({str(tmp_path)!r})
jaxsel.dredge("y ~ M + So + Ed + Po1 + LF + NW", jaxsel.datasets.load("uscrime"))
""")
    assert any(tmp_path.iterdir())


def test_a_truncated_cache_entry_is_replaced_without_a_warning(tmp_path):
    code = f"""
import pathlib, warnings, jax, numpy, jaxsel
from jaxsel.runtime import backend
warnings.simplefilter("error")
directory = pathlib.Path({str(tmp_path)!r})
jaxsel.enable_disk_cache(directory)

def compile_and_run(size):
    backend._executables.clear()
    jax.clear_caches()
    return backend.run_kernel(lambda x: (2 * x,), (numpy.ones((1, size)),), compiled=True)

compile_and_run(2)
(corrupt_entry,) = directory.glob("*-cache")
compile_and_run(3)
(intact_entry,) = set(directory.glob("*-cache")) - {{corrupt_entry}}
modified_time = intact_entry.stat().st_mtime_ns
for truncated_size in 100, 0:
    corrupt_entry.write_bytes(corrupt_entry.read_bytes()[:truncated_size])
    print(numpy.asarray(compile_and_run(2)[0]).sum(), corrupt_entry.stat().st_size > 100)
print(intact_entry.stat().st_mtime_ns == modified_time, jax.config.jax_raise_persistent_cache_errors)
"""
    assert run_python(code) == "4.0 True\n4.0 True\nTrue False\n"
