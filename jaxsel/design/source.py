"""Keep the user's table for options that name a column outside the formula."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from jaxsel.data.rows import check_columns
from jaxsel.errors import JaxselError


class SourceTable:
    """This wraps `table` and omits it from pickles, so that a stored result holds no unused column."""

    def __init__(self, table: pd.DataFrame | None = None) -> None:
        self._table = None if table is None else table.copy(deep=False)

    def __reduce__(self) -> tuple:
        return SourceTable, ()

    def get_column(self, name: str, option: str) -> np.ndarray[Any, Any]:
        """Return column `name`, which the user passed as the parameter `option`."""
        if self._table is None:
            raise JaxselError(f"A stored result keeps only its formula's columns. Give `{option}` as an array.")
        check_columns(self._table, [name], f" in `{option}`")
        return self._table[name].to_numpy()
