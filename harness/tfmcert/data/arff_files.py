"""ARFF, the format of Weka and OpenML."""

import re

import arff
import pandas as pd

from tfmcert.data.cells import dates_or_text
from tfmcert.errors import InputError, summary

ATTRIBUTE = re.compile(r"""^[ \t]*@attribute[ \t]+('[^'\n]*'|"[^"\n]*"|\S+)[ \t]+(\S.*)$""", re.I | re.M)


def is_arff(text: str) -> bool:
    return re.match(r"(?:\s|%.*+)*+@relation\s", text, re.I) is not None


def parse_arff(text: str, name: str) -> pd.DataFrame:
    dates: list[bool] = []

    def declared_safely(attribute: re.Match[str]) -> str:
        """The library cuts the decimals off an `integer`, which the format allows, and knows no `date`."""
        kind = attribute[2].strip()
        dates.append(kind.lower().startswith("date"))
        return (
            f"@attribute {attribute[1]} {'string' if dates[-1] else 'numeric' if kind.lower() == 'integer' else kind}"
        )

    try:
        content = arff.loads(ATTRIBUTE.sub(declared_safely, text))
    except arff.ArffException as error:
        raise InputError(f"{name} is not valid ARFF ({_message(error)}); correct it, or save it as CSV") from error
    frame = pd.DataFrame(content["data"], columns=[attribute for attribute, _ in content["attributes"]])
    for (attribute, kind), is_date in zip(content["attributes"], dates, strict=True):
        column = frame[attribute]
        if is_date and column.notna().any():
            frame[attribute] = dates_or_text(column, name)
        elif kind != "STRING" and (numbers := pd.to_numeric(column, errors="coerce")).count() == column.count():
            frame[attribute] = numbers.astype(float)  # Nominal numbers too, as they would be in a CSV file.
    return frame


def _message(error: arff.ArffException) -> str:
    try:
        return summary(error)
    except (TypeError, ValueError):  # The library formats the message again, with the user's percent signs in it.
        return f"{type(error).__name__} at line {error.line}"
