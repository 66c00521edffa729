"""All jobs of `python -m benchmarks` by name, in the order in which they run."""

from benchmarks import cluster, dredges, first_calls, gpu, large_searches, reading, replicates, scale, stepwise_lasso

_MODULES = [dredges, stepwise_lasso, replicates, large_searches, scale, reading, cluster, gpu, first_calls]
BENCHMARKS = {benchmark.name: benchmark for module in _MODULES for benchmark in module.BENCHMARKS}
