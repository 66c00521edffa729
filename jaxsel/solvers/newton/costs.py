"""The cost model and the batch sizes of the Newton solver. The coefficients are empirical, for one CPU core."""

from __future__ import annotations

from typing import NamedTuple

from jaxsel.solvers.likelihood import Likelihood

MAX_DENSE_COLUMNS = 32  # in a design of up to this many columns, every model has a slot for each
MIN_BFGS_BATCH_SIZE = 64
_MAX_COLUMNS_PER_DENSE_SLOT = 4  # in a wider design, a model is dense if it has this fraction of the columns

# The time of a compiled BFGS fit.
_SECONDS_PER_ROW = 1e-8
_SECONDS_PER_PRODUCT = 1e-11  # in a shared matrix product
_SECONDS_PER_MODEL = 2e-6
_SECONDS_PER_CUBED_SIZE = 4e-9
_SPARSE_GRAM_COST = 20  # shared products for each entry of a sparse model's Gram matrix
_SPARSE_GRADIENT_COST = 10  # shared products for each design column

# Other fits, relative to that time.
_NUMPY_SLOWDOWN = 15
_NUMPY_SECONDS_PER_MODEL = 3e-5
_MULTISTART_SLOWDOWN = 30
_NUMPY_MULTISTART_SLOWDOWN = 3  # relative to a compiled fit from several starts

# A BFGS kernel fits `lanes` models at a time, and `steps` such batches in one execution.
_LANES = 64
_WIDE_DESIGN_LANES = 16
_MAX_NARROW_DESIGN_COLUMNS = 128
_MAX_STEPS = 16
_ROW_WORK_PER_LANE = 2**17  # in one execution, in units of the elementwise work on one row
_PRODUCTS_PER_ROW_WORK = 1000
_ROW_WORK_PER_COLUMN = 300

_NUMPY_CALL_ROWS = 2**18  # rows times models
_MAX_NUMPY_CALL_MODELS = 256
_PLAIN_BATCH_ENTRIES = 2**15  # so that the arrays stay in cache
_DAMPED_BATCH_ROWS = 2**20  # rows times models
_DAMPED_BATCH_BASIS_ENTRIES = 2**21
_MAX_DAMPED_BATCH_SIZE = 1024

# Compiling the damped Newton kernel for the stragglers of a BFGS batch pays from this many rows times models.
_MIN_COMPILED_STRAGGLER_ROWS = 2**17
_OBSERVED_STRAGGLER_COST = 32  # of a row, if the likelihood uses its observed information

_SUBMODEL_ROWS = 2**17  # rows times the submodels that are fitted for one model
_MIN_SUBMODEL_LIMIT = 8
_MAX_SUBMODEL_LIMIT = 256


class NewtonCosts(NamedTuple):
    """The costs of fitting `likelihood` to a design with `row_count` rows and `column_count` columns."""

    row_count: int
    column_count: int
    likelihood: Likelihood

    def is_dense(self, size: float) -> bool:
        """Return whether models of `size` columns resemble the global model more than the empty one."""
        return self.column_count <= max(_MAX_COLUMNS_PER_DENSE_SLOT * size, MAX_DENSE_COLUMNS)

    @property
    def max_sparse_size(self) -> int:
        """A number of slots that holds every model that is not dense."""
        return -(-self.column_count // _MAX_COLUMNS_PER_DENSE_SLOT)

    def estimate_seconds(self, size: float, compiled: bool, has_several_starts: bool) -> float:
        """Return the approximate time to fit one model of `size` columns."""
        if self.is_dense(size):
            product_count: float = self.column_count**2
        else:
            product_count = _SPARSE_GRAM_COST * size * size + _SPARSE_GRADIENT_COST * self.column_count
        row_seconds = self.row_count * (_SECONDS_PER_ROW + _SECONDS_PER_PRODUCT * product_count)
        seconds = row_seconds * self.likelihood.relative_cost + _SECONDS_PER_MODEL + _SECONDS_PER_CUBED_SIZE * size**3
        if has_several_starts:
            return _MULTISTART_SLOWDOWN * (seconds if compiled else _NUMPY_MULTISTART_SLOWDOWN * seconds)
        return seconds if compiled else _NUMPY_SLOWDOWN * seconds + _NUMPY_SECONDS_PER_MODEL

    @property
    def bfgs_lanes(self) -> int:
        return _WIDE_DESIGN_LANES if self.column_count > _MAX_NARROW_DESIGN_COLUMNS else _LANES

    @property
    def bfgs_steps(self) -> int:
        work_per_row = 1 + self.column_count**2 // _PRODUCTS_PER_ROW_WORK
        work_per_model = self.row_count * work_per_row + _ROW_WORK_PER_COLUMN * self.column_count
        max_steps = max(_ROW_WORK_PER_LANE // work_per_model, 1)
        return min(1 << (max_steps.bit_length() - 1), _MAX_STEPS)  # a power of two

    @property
    def numpy_call_size(self) -> int:
        """The smallest number of models for which a call on NumPy is efficient."""
        return min(max(_NUMPY_CALL_ROWS // self.row_count, 1), _MAX_NUMPY_CALL_MODELS)

    def get_plain_batch_size(self, size: int) -> int:
        """Return the number of models of `size` columns that take plain Newton steps together."""
        return max(_PLAIN_BATCH_ENTRIES // (self.row_count + 2 * size**2), 1)

    def get_damped_batch_size(self, basis_entry_count: int) -> int:
        """Return the number of models in a batch of damped steps, if each basis has `basis_entry_count` entries."""
        max_sizes = (_DAMPED_BATCH_ROWS // self.row_count, _DAMPED_BATCH_BASIS_ENTRIES // basis_entry_count)
        return max(min(*max_sizes, _MAX_DAMPED_BATCH_SIZE), 1)

    def get_min_compiled_stragglers(self, size: int) -> float:
        """Return the number of BFGS stragglers of `size` columns that repay compiling the damped Newton kernel."""
        if self.likelihood.properties.uses_observed_information:
            return _MIN_COMPILED_STRAGGLER_ROWS / (self.row_count * _OBSERVED_STRAGGLER_COST)
        if size > MAX_DENSE_COLUMNS:  # BLAS does most of the work on either backend
            return float("inf")
        return _MIN_COMPILED_STRAGGLER_ROWS / self.row_count

    @property
    def max_submodels(self) -> int:
        return min(max(_SUBMODEL_ROWS // self.row_count, _MIN_SUBMODEL_LIMIT), _MAX_SUBMODEL_LIMIT)
