"""The report's figures, as images that are embedded in the page."""

import base64
import io
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from botorch_mocu import plots
from botorch_mocu.campaign import Campaign
from botorch_mocu.campaign.descriptions import format_exact
from botorch_mocu.campaign.output_names import get_statistic_name
from botorch_mocu.tables.columns import Column
from botorch_mocu.tables.names import split_words

FIGURE_INCHES = 4.4, 3.2  # Two fit side by side on a printed page.
FRONT_INCHES = 9.0, 3.8  # The full width, but low enough to leave the next runs in view.
RECOMMENDED_STYLE: dict[str, Any] = {
    "label": "recommended",
    "marker": "D",
    "linestyle": "",
    "color": "C2",
    "fillstyle": "none",
}
HEAT_MAP_INCHES = 9.0, 5.0  # The full width of the page.
MAX_HEAT_MAP_ROWS = 16  # More rows are too thin to label.
FIGURE_DPI = 150  # Sharp on a phone, at a few tens of kB each.
PNG_COMPRESSION = 3  # Higher levels cost more time than they save in size.
MARGINS = {"left": 0.11, "bottom": 0.16, "right": 0.96, "top": 0.9}  # Fit one-line labels.
MARGIN_PER_CHARACTER = 0.019  # The width of a tick label's character, as a fraction of the figure.
MAX_LABEL_LENGTH = 24  # `plots` shortens longer labels.
MAX_BAR_COUNT = 10  # More bars are too thin to label.
MAX_LEVEL_COUNT = 12  # Likewise for a category's levels.
MIN_PROFILE_INDEX = 0.03  # A feature with a smaller Sobol index has a flat profile.

_ORDER_WORDS = {"date", "day", "round", "batch", "run", "order", "experiment", "iteration", "week"}


class Image(NamedTuple):
    """A PNG as a data URI, and its caption."""

    source: str
    caption: str


def _render_image(caption: str, plot: Callable[..., Axes], *args: Any, **kwargs: Any) -> Image:
    figure = Figure(figsize=FIGURE_INCHES)
    ax = plot(*args, ax=figure.subplots(), **kwargs)
    # The margin follows from the labels' lengths, since a layout engine would draw twice.
    label_length = max((len(label.get_text()) for label in ax.get_yticklabels()), default=0)
    left = MARGINS["left"] + MARGIN_PER_CHARACTER * min(label_length, MAX_LABEL_LENGTH)
    figure.subplots_adjust(**MARGINS | {"left": left})
    return _encode_figure(figure, caption)


def _encode_figure(figure: Figure, caption: str) -> Image:
    png = io.BytesIO()
    figure.savefig(
        png, format="png", dpi=FIGURE_DPI, pil_kwargs={"compress_level": PNG_COMPRESSION}
    )
    return Image(f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}", caption)


def _order_measured_rows(campaign: Campaign) -> tuple[np.ndarray, str]:
    """Return the positions of the measured rows in the order of the runs, and words for it."""
    state = campaign.study
    rows = np.flatnonzero(state.user_table.results.notna().any(axis=1))
    for name in campaign.ignored:
        if not _ORDER_WORDS & set(split_words(name)):
            continue
        column = Column(state.user_frame[name].iloc[rows])
        is_iso_date = pd.Series(column.text, dtype=str).str.match(r"\d{4}-\d\d-\d\d").all()
        if is_iso_date or np.isfinite(column.values).all():
            order = np.argsort(column.text if is_iso_date else column.values, kind="stable")
            return rows[order], f"in the order of {name}"
    caveat = "" if state.settings.ranges else ", which need not be that of the runs"
    return rows, f"in the order of the table's rows{caveat}"


def _find_counted_rows(campaign: Campaign) -> np.ndarray:
    """Return the mask of the rows that are allowed, and at any target fidelity."""
    data = campaign.study.data
    return (data.is_allowed & (data.groups.context_of_design >= 0))[data.design_of_row]


def plot_contexts(campaign: Campaign) -> Iterator[Image]:
    """Plot each target's predictions for the leading conditions, in each context."""
    state = campaign.study
    if not (state.settings.contexts and campaign.has_model):
        return
    utilities = state.selector.decision.compute_scalarizations()
    shortfalls = (utilities.amax(0) - utilities).amin(-1).numpy()
    actions = state.data.action_designs[np.argsort(shortfalls, kind="stable")[:MAX_HEAT_MAP_ROWS]]
    grid = state.predict_by_context(actions)
    conditions = [name for name in campaign.features if name not in state.settings.context_columns]
    rows = state.data.features.iloc[actions][conditions].to_numpy(object)
    labels = [format_exact(list(row)) for row in rows]
    for target in state.settings.measured_targets:
        means = pd.DataFrame(
            grid.predictions[get_statistic_name(target, "mean")], labels, grid.labels
        )
        means = means.rename_axis(
            index=format_exact(conditions), columns=format_exact(state.settings.contexts)
        )
        figure = Figure(figsize=HEAT_MAP_INCHES, layout="constrained")
        plots.heat_map(means, ~np.isnan(grid.results[target]), target, ax=figure.subplots())
        caption = (
            f"Predicted {target} of the {len(actions)} leading conditions, the best first, in each "
            "context. Dots mark the measured cells."
        )
        yield _encode_figure(figure, caption)


def plot_progress(campaign: Campaign) -> Iterator[Image]:
    """Plot each target's results in order, with the best feasible one so far."""
    state = campaign.study
    data = state.data
    rows, order_description = _order_measured_rows(campaign)
    results = data.observations.iloc[rows]
    is_feasible = data.satisfies_outcome_constraints(results.to_numpy())
    is_feasible &= _find_counted_rows(campaign)[rows]
    for target, sign in state.settings.sign_by_target.items():
        is_observed = results[target].notna().to_numpy()
        if not is_observed.any() or target in state.settings.computed:
            continue
        is_uncontradicted = state.uncontradicted_observations[target].notna().to_numpy()[rows]
        yield _render_image(
            f"Each result of {target}, {order_description}, and the best so far.",
            plots.progress,
            results[target][is_observed],
            sign * np.inf if sign else state.settings.match[target],
            (is_feasible & is_uncontradicted)[is_observed],
            label=target,
        )


def plot_effects(campaign: Campaign, target: Hashable, max_profile_count: int) -> Iterator[Image]:
    """Plot the Sobol indices of `target`, and its profiles along the leading features."""
    state = campaign.study
    indices = campaign.effects(target)
    if len(indices) > 1:
        caption = (
            f"How much of the variation in {target} each feature explains alone (its Sobol index), "
            "with a 90% interval. Control the features with long bars most closely."
        )
        yield _render_image(caption, plots.effects, indices[:MAX_BAR_COUNT])
    others = indices.index[1:][indices["share"][1:] >= MIN_PROFILE_INDEX]
    features = [*indices.index[:1], *others][:max_profile_count]
    profiles = {feature: campaign.profile(feature, target) for feature in features}
    interval_ends = pd.concat(profiles.values()).iloc[:, 2:].to_numpy()
    axis_limits = interval_ends.min(), interval_ends.max()
    is_minimized = target in state.settings.minimize
    for feature, profile in profiles.items():
        caption = f"Mean {target} over the allowed designs, by {feature}, with its 90% interval."
        if not state.user_table.is_numeric(feature):
            if len(profile) > MAX_LEVEL_COUNT:
                caption += f" The leading {MAX_LEVEL_COUNT} are shown."
            profile = profile.sort_values(profile.columns[0], ascending=is_minimized)
            profile = profile[:MAX_LEVEL_COUNT]
        yield _render_image(caption, plots.profile, profile, target, axis_limits)


def plot_pareto_front(campaign: Campaign, has_recommendation: bool) -> Iterator[Image]:
    """Plot the feasible results and the recommendations in the first two signed targets."""
    state = campaign.study
    data = state.data
    targets = (state.settings.maximize + state.settings.minimize)[:2]
    if len(targets) < 2:
        return
    results = state.uncontradicted_observations
    is_feasible = data.satisfies_outcome_constraints(results.to_numpy())
    points = results[is_feasible & _find_counted_rows(campaign)][targets].dropna()
    if not len(points):
        return
    is_maximized = [target in state.settings.maximize for target in targets]
    figure = Figure(figsize=FRONT_INCHES, layout="constrained")
    ax = plots.pareto_front(points, is_maximized, targets, ax=figure.subplots())
    directions = [
        f"{'higher' if is_higher else 'lower'} {target}"
        for is_higher, target in zip(is_maximized, targets, strict=True)
    ]
    caption = (
        "Each dot is a result that meets the constraints. The line joins those that no other beats "
        f"in both respects: {' and '.join(directions)}."
    )
    if has_recommendation:
        X = data.X[state.selector.recommend_designs()]
        predictions = state.surrogate.action_predictor.predict(X)
        ax.plot(
            *(predictions[get_statistic_name(name, "mean")] for name in targets),
            **RECOMMENDED_STYLE,
        )
        ax.legend(frameon=False)
        caption += " Diamonds are the predictions of what is recommended."
    yield _encode_figure(figure, caption)


def plot_cross_validation(campaign: Campaign) -> Iterator[Image]:
    """Plot each measured column's leave-one-out predictions against its results."""
    for column, result in campaign.study.surrogate.cross_validate().items():
        caption = f"Each result of {column}, predicted from the others, with its 90% interval."
        yield _render_image(
            caption, plots.parity, result.observed, result.mean, result.sd, label=str(column)
        )
