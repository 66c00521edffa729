"""Classic data sets, as R distributes them. `CREDITS` says what each holds and who collected it."""

from __future__ import annotations

from pathlib import Path

import pandas as pd

from jaxsel.data.files import read_table
from jaxsel.errors import check_choice

CREDITS = {
    "airquality": "Daily ozone and weather in New York, 1973. New York State Department of Conservation and the "
    "National Weather Service, in Chambers, Cleveland, Kleiner and Tukey (1983). R: datasets::airquality.",
    "cbpp": "Bovine pleuropneumonia in Ethiopian herds. Lesnoff et al. (2004). R: lme4::cbpp.",
    "cement": "Heat given off by hardening cement. Woods, Steinour and Starke (1932). R: MuMIn::Cement.",
    "pima": "Diabetes in 200 Pima women. Smith, Everhart, Dickson, Knowler and Johannes (1988). R: MASS::Pima.tr.",
    "quine": "Days absent from school in New South Wales. S. Quine, in Aitkin (1978). R: MASS::quine.",
    "sleepstudy": "Reaction times under sleep restriction. Belenky et al. (2003). R: lme4::sleepstudy.",
    "uscrime": "Crime rates in 47 US states, 1960. Ehrlich (1973) and Vandaele (1978). R: MASS::UScrime.",
}


def path(name: str) -> Path:
    """Return the path of the CSV file of the data set `name`."""
    check_choice("data set", name, list(CREDITS))
    return Path(__file__).with_name(f"{name}.csv")


def load(name: str) -> pd.DataFrame:
    """Return the data set `name` as a DataFrame."""
    return read_table(path(name))
