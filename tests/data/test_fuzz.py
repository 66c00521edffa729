"""Any formula and any file give a result or a JaxselError. JAXSEL_FUZZ multiplies the number of iterations."""

import io
import os
import random
import tracemalloc
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from file_variants import EXPECTED_TABLE, FILE_VARIANTS

import jaxsel
from jaxsel.data.rows import CompleteRows
from jaxsel.design.design import build_design
from jaxsel.design.formula.functions import FUNCTIONS

ITERATION_MULTIPLIER = int(os.environ.get("JAXSEL_FUZZ", "1"))
FUNCTION_NAMES = [name for name in FUNCTIONS if name[0].isalpha()]
ATOMS = ["x0", "x1", "f", "g", "w", "flag", "day"] * 4
ATOMS += [".", "0", "1", "2", "1e308", "1e999", "0.5", "'a'", "''", "TRUE", "T", "pi", "`x 1`", "c()", "c(1, 2)"]
OPERATORS = [*"+++-**:/^|&<~", "||", "&&", "==", "!=", "%in%", "%%", "%/%"]
KEYWORDS = ["degree", "raw", "ref", "levels", "labels", "center", "scale", "base", "digits", "na.rm", "x", "state"]
KEYWORDS += ["trim", "l", "deg", "test", "ordered", "lower.tail"]
MUTATION_BYTES = [*b',;\t"\n\r \0.-#|e1', *b"\xff\xfe\xc3\xa0"]


def generate_expression(rng, depth):
    kind = rng.random()
    if depth == 0 or kind < 0.25:
        return rng.choice(ATOMS)
    if kind < 0.5:
        return f"{generate_expression(rng, depth - 1)} {rng.choice(OPERATORS)} {generate_expression(rng, depth - 1)}"
    if kind < 0.62:
        return rng.choice(["({})", "({})", "-{}", "I(!{})", "(1 | {})", "({} | g)"]).format(
            generate_expression(rng, depth - 1)
        )
    arguments = [generate_expression(rng, depth - 1) for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 2, 3]))]
    arguments = [f"{rng.choice(KEYWORDS)} = {argument}" if rng.random() < 0.1 else argument for argument in arguments]
    return f"{rng.choice(FUNCTION_NAMES)}({', '.join(arguments)})"


def mutate_sequence(rng, original, alphabet):
    items = list(original)
    for _ in range(rng.choice([1, 1, 2, 5, 20])):
        start = rng.randrange(len(items) + 1)
        fragment = items[rng.randrange(len(items) + 1) :][: rng.randrange(30)]
        items[start : start + rng.choice([0, 0, 1, 1, 10])] = rng.choice([[], [rng.choice(alphabet)], fragment])
    return items


def test_any_formula_gives_a_design_or_a_clear_error(table):
    data = table.head(20).assign(flag=lambda t: t["w"] > 1, day=pd.date_range("2020-01-01", periods=20))
    success_count = 0
    for seed in range(1500 * ITERATION_MULTIPLIER):
        rng = random.Random(seed)
        formula = (
            f"{generate_expression(rng, 2) if seed % 5 == 0 else 'y'} ~ {generate_expression(rng, rng.randint(1, 3))}"
        )
        if seed % 4 == 0:
            formula = "".join(mutate_sequence(rng, formula, "()`'\"~,=\\\n\0%é\u0663\u00b2\ud800"))
        with suppress(jaxsel.JaxselError):
            design = build_design(formula, data)
            assert np.isfinite(design.x).all(), formula
            reencoded = design.encode_rows(data, range(design.coding.term_count), groups=True)
            np.testing.assert_allclose(reencoded.x, design.x, 1e-9, 1e-9, err_msg=formula)
            success_count += 1
    assert success_count > 200 * ITERATION_MULTIPLIER


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_any_file_gives_a_table_or_a_clear_error(suffix, tmp_path):
    workbook = io.BytesIO()
    EXPECTED_TABLE.to_excel(workbook, index=False)
    originals = list(FILE_VARIANTS.values()) if suffix == "csv" else [workbook.getvalue()]
    success_count = 0
    for seed in range(300 * ITERATION_MULTIPLIER):
        rng = random.Random(seed)
        content = (
            rng.randbytes(rng.randrange(40))
            if seed % 10 == 0
            else mutate_sequence(rng, rng.choice(originals), MUTATION_BYTES)
        )
        file = tmp_path / f"data.{suffix}"
        file.write_bytes(bytes(content))
        options = rng.choice([{}] * 6 + [{"skip": 2}, {"sep": " "}, {"decimal": ","}, {"encoding": "latin-1"}])
        with suppress(jaxsel.JaxselError):
            table = jaxsel.read_table(file, **options)
            success_count += 1
            for name in table:
                CompleteRows(table, [name]).get_column(name)
    assert success_count > 10 * ITERATION_MULTIPLIER


@pytest.mark.parametrize(
    "right_side",
    [
        "x0" + " + x0" * 30_000,
        "-" * 5000 + "x0",
        "x0" + "^2" * 5000,
        "I(x0" + " + 1" * 5000 + ")",
        "*".join(f"I(x0 + {i})" for i in range(40)),
        "(" + "+".join(f"I(x0 + {i})" for i in range(1999)) + ")^1999",
        "(" + "*".join(f"x{i}" for i in range(10)) + ")^1000",
        "poly(x0, 1e9)",
        ":".join(f"poly(x{i}, 50)" for i in range(6)),
        ":".join(f"factor(x{i})" for i in range(6)),
        "cbind(" + "poly(x0, 50), " * 6000 + "x0)",
        "+".join(f"poly(x0 + {i}, 50)" for i in range(1999)),
        "+".join(f"(1 | I(x0 > {i} / 1e9))" for i in range(3000)),
    ],
    ids=lambda value: value[:20],
)
def test_a_formula_above_a_limit_is_rejected_before_allocation(right_side, table):
    tracemalloc.start()
    try:
        with pytest.raises(jaxsel.JaxselError, match=r"limit|more than|from 1 to"):
            jaxsel.fit(f"y ~ {right_side}", table)
        assert tracemalloc.get_traced_memory()[1] < 3e7
    finally:
        tracemalloc.stop()


def test_a_vector_broadcasts_over_each_column_of_a_matrix(table):
    x = build_design("y ~ 0 + I(poly(x0, 1, raw = TRUE) * w) + I(cbind(x1, x2) - w)", table).x
    np.testing.assert_allclose(x, np.c_[table["x0"] * table["w"], table[["x1", "x2"]].sub(table["w"], axis=0)])
