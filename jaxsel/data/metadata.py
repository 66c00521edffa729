"""Keys of `DataFrame.attrs` under which the file reader records what an analysis of the table has to report."""

from __future__ import annotations

ENCODING = "jaxsel_encoding"  # the encoding of a text file
NOTES = "jaxsel_notes"  # sentences for the printout of a result
DATE_ERRORS = "jaxsel_date_errors"  # by column name, why a column of dates was left as text
