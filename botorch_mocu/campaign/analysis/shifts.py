"""Detection of shifts in the results between days or batches that the model is not given."""

from collections.abc import Hashable

import pandas as pd

from botorch_mocu.campaign.surrogate.model import Surrogate
from botorch_mocu.tables import ExclusionReason, ParsedTable
from botorch_mocu.tables.columns import Column
from botorch_mocu.tables.names import DATE_WORDS, split_words

MIN_LOG_BAYES_FACTOR = 5.0  # Odds of 150 to 1. Every batch is a new test, so it must be strict.

_GROUP_WORDS = DATE_WORDS | {"week", "batch", "lot", "plate", "round", "run", "session", "operator"}


def find_grouping_columns(table: ParsedTable) -> list[Hashable]:
    """Find the ignored columns that record when, or in which batch, the runs were made."""
    return [
        name
        for name in table.roles.ignored
        if table.roles.ignored[name] is ExclusionReason.DATES
        or _GROUP_WORDS & set(split_words(name))
    ]


def describe_shifts(table: ParsedTable, surrogate: Surrogate) -> list[str]:
    """Write a remark for each grouping column that the results depend on."""
    remarks = []
    for name in find_grouping_columns(table):
        row_groups, _ = pd.factorize(Column(table.raw_table.frame[name]).text)
        for measured_column in table.roles.measured:
            if surrogate.compute_shift_evidence(measured_column, row_groups) > MIN_LOG_BAYES_FACTOR:
                remarks.append(
                    f"The results of {measured_column!r} shift with {name!r}, by more than their "
                    f"noise explains. To correct for that, pass --covariate {str(name)!r} "
                    "(covariates=)."
                )
                break
    return remarks
