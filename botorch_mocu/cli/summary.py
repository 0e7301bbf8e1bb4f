"""The results of a replay and of a descriptor search, as plain data."""

from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from botorch_mocu.report.records import Records, to_plain_records
from botorch_mocu.tables import ColumnSpec, ParsedTable, parse_table, read_table
from botorch_mocu.tables.columns import Column
from botorch_mocu.tables.names import resolve_column

ANSWER_DIGITS = 5  # Of the constants in the chosen formula; the JSON has them all.
FRONT_DIGITS = 6  # One more on the front, whose formulas can differ by little.

_NO_FORMULA = "Nothing found. No formula explains the column better than chance would."


def summarize_replay(history: pd.DataFrame) -> Records:
    """Average each policy's results over its runs. One that never finds the top counts one more."""
    runs = history.groupby(["policy", "run"], sort=False).agg(
        best=("best", "last"),
        has_top=("found", "last"),
        experiment_count=("found", lambda has_top: (~has_top).sum()),
    )
    summary = runs.groupby("policy", sort=False).agg(
        best_at_end=("best", "mean"),
        best_se=("best", "sem"),
        share_finding_top=("has_top", "mean"),
        experiments_to_top=("experiment_count", "mean"),
        experiments_se=("experiment_count", "sem"),
    )
    return to_plain_records(summary.reset_index())


def _round_formula(formula: Any, digit_count: int) -> str:
    constants = {atom: atom.evalf(digit_count) for atom in formula.atoms() if atom.is_Float}
    return str(formula.xreplace(constants))


def read_descriptor_table(
    path: Path,
    target: str,
    features: list[str],
    ignore: list[str],
    classify: bool,
    sheet_name: str | None,
) -> tuple[ParsedTable, pd.Series]:
    """Read the table of a descriptor search, and its target: numbers, or with `classify` text."""
    table = read_table(path, [target, *features], sheet_name=sheet_name)
    targets, feature_names, ignored_names = (
        [resolve_column(name, table.frame.columns) for name in names]
        for names in ([target], features, ignore)
    )
    name = targets[0]
    column = Column(table.frame[name])
    if classify:  # for the roles, all that matters is which rows have a class
        table = replace(table, frame=table.frame.copy())
        table.frame[name] = np.where(column.is_missing, np.nan, 1)
    parsed = parse_table(
        table, ColumnSpec(targets, feature_names, ignored_names, is_campaign=False)
    )
    y = parsed.values[name]
    if classify:
        y = pd.Series(column.text, dtype=object, name=name).where(y.notna())
    return parsed, y


def search_descriptors(
    parsed: ParsedTable, y: pd.Series, has_named_features: bool, **options: Any
) -> dict[str, Any]:
    """Run the search, and return the chosen formula and the front of error against complexity."""
    from botorch_mocu.campaign.data.descriptors import find_descriptors  # loads scikit-learn

    model, X = find_descriptors(parsed.values[parsed.roles.features], y, **options)
    is_classifier = hasattr(model, "classes_")
    ignored: dict[Hashable, str] = {}
    if not has_named_features:
        ignored = {name: reason.value for name, reason in parsed.roles.ignored.items()}
    ignored |= {name: "not numeric" for name in parsed.roles.features if name not in X}
    front_formulas = [_round_formula(formula, FRONT_DIGITS) for formula in model.front_["formula"]]
    is_validated = not np.isnan(model.error_)
    validation = "The search was stopped, so this formula has not been validated."
    if is_validated:
        validation = (
            f"Expect an {'error rate' if is_classifier else 'RMSE'} of about {model.error_:.2g}, "
            f"where a constant has {model.baseline_error_:.2g}. This is cross-validated; the "
            "front's errors are not."
        )
    has_formula = bool(model.descriptors_)
    fields = {
        "answer": {
            "Found": _round_formula(model.formula_, ANSWER_DIGITS) if has_formula else _NO_FORMULA,
            "On new rows": validation,
        },
        "error_on_new_rows": model.error_ if is_validated else None,
        "front": model.front_.assign(formula=front_formulas).to_dict("records"),
        "formula": str(model.formula_) if has_formula else None,
        "constants": to_plain_records(model.constants_) if has_formula else [],
        "latex": model.latex_,
        "features": list(X),
        "ignored": ignored,
        "remarks": list(parsed.remarks),
    }
    if is_classifier:
        fields["classes"] = model.classes_.tolist()
    return fields


def format_descriptors_for_terminal(fields: dict[str, Any]) -> dict[str, Any]:
    """Label the front's errors as training errors, and show no formula if none is significant."""
    formatted = {key: value for key, value in fields.items() if key != "error_on_new_rows"}
    if fields["formula"] is None:
        del formatted["latex"]
        return formatted | {"front": []}
    front = [
        {"training error" if key == "error" else key: value for key, value in row.items()}
        for row in fields["front"]
    ]
    return formatted | {"front": front}
