"""The one exception to the planner's decision to compile: the last few unconverged models of a batch."""

from __future__ import annotations


class StragglerDispatcher:
    """Chooses the backend for each evaluation of one batch of models.

    A compiled kernel has a fixed batch size, and pads a smaller input to it. Once few models remain, NumPy evaluates
    them sooner than the kernel evaluates the padding. The first evaluation always follows the planner's decision,
    `compiled`, so that a job that is planned as compiled runs its kernel however small it is.

    Create one dispatcher for each batch, so that the backend does not depend on other batches or on threads. Pass
    `has_used_kernel=True` for the models that another solver's compiled kernel left unconverged.
    """

    def __init__(self, compiled: bool, has_used_kernel: bool = False) -> None:
        self.compiled = compiled
        self._has_used_kernel = has_used_kernel

    def should_use_kernel(self, model_count: int, min_model_count: float) -> bool:
        """Return whether the next evaluation, of `model_count` models, uses the compiled kernel.

        `min_model_count` is the smallest number of models for which the padded kernel is faster than NumPy.
        """
        if not self.compiled or (self._has_used_kernel and model_count < min_model_count):
            return False
        self._has_used_kernel = True
        return True
