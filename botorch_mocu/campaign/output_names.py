"""Names of the columns that a campaign adds to the user's rows."""

from collections.abc import Container, Hashable

#: The ends of the 90% credible interval: quantile levels by column suffix.
INTERVAL_QUANTILES = {"5%": 0.05, "95%": 0.95}
MOMENT_STATISTICS = "mean", "sd"
PREDICTION_STATISTICS = (*MOMENT_STATISTICS, *INTERVAL_QUANTILES)


def get_statistic_name(column: Hashable, statistic: str) -> str:
    """Return the name of one of the `PREDICTION_STATISTICS` of a measured `column`."""
    return f"{column}_{statistic}"


def get_output_name(name: str, user_columns: Container[Hashable]) -> str:
    """Return `name`, with underscores appended until it is not one of `user_columns`."""
    while name in user_columns:
        name += "_"
    return name
