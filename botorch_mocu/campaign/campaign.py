"""Ask for experiments, tell their results, and get a recommendation."""

from collections.abc import Hashable, Sequence
from os import PathLike
from typing import Any, Self

import pandas as pd

from botorch_mocu.campaign import storage
from botorch_mocu.campaign.analysis.sensitivity import SensitivityAnalysis
from botorch_mocu.campaign.data.column_names import resolve_column_names
from botorch_mocu.campaign.data.loading import (
    load_table,
    parse_campaign_table,
)
from botorch_mocu.campaign.data.source_tasks import load_source_tasks
from botorch_mocu.campaign.output_names import get_output_name, get_statistic_name
from botorch_mocu.campaign.policy import POLICY
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.campaign.state import CampaignState
from botorch_mocu.exceptions import InputError
from botorch_mocu.models import BMAModel
from botorch_mocu.models.sampled.warping import OutcomeWarping
from botorch_mocu.priors import Knowledge
from botorch_mocu.support.checks import check_count
from botorch_mocu.tables import ExclusionReason, ReplicateRequests, merge_results
from botorch_mocu.tables.names import resolve_column


class Campaign:
    r"""A search for the best row of a table, in which empty target cells mean "not measured".

    A target cell may also say `pending` (the result is on its way) or `failed` (the run gave
    none, which counts against designs like it).

    Example:
        >>> campaign = Campaign("alloys.csv", maximize="K")
        >>> batch = campaign.ask(3)
        >>> campaign.tell(batch.assign(K=[151.0, 187.5, 140.2]))
        >>> campaign.recommend(), campaign.remaining_mocu()
    """

    def __init__(
        self,
        table: pd.DataFrame | str | PathLike[str],
        maximize: Any = None,
        minimize: Any = None,
        *,
        config: str | PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        r"""
        Args:
            table: A DataFrame, which is copied, or a CSV, TSV or xlsx file, which is only read.
            maximize: The target column, or a list of them, where more is better. A unit in
                brackets may be left off its name.
            minimize: Likewise, where less is better. Up to four targets in all.
            config: A TOML file of settings, which the other arguments override.
            **options: `match`, `ranges`, `constraints`, `knowledge` and more: see `Settings`.
        """
        settings = Settings.read(config, maximize=maximize, minimize=minimize, **options)
        raw_table = load_table(table, settings)
        settings = load_source_tasks(resolve_column_names(settings, raw_table))
        self.study = CampaignState(parse_campaign_table(raw_table, settings), settings)
        self._seen_digests: set[bytes] = set()  # Of the saved files that it has read or written.

    @property
    def study(self) -> CampaignState:
        """The current state, which `tell` replaces."""
        return self._state

    @study.setter
    def study(self, state: CampaignState) -> None:
        self._state = state
        self._suggested_replicate_rows: list[int] = []

    @property
    def targets(self) -> list[Hashable]:
        """The columns to maximise, then those to minimise, then those to match."""
        return self.study.settings.targets

    @property
    def features(self) -> list[Hashable]:
        """The columns that the model uses."""
        return self.study.feature_names

    @property
    def ignored(self) -> dict[Hashable, str]:
        """The other columns, each with the reason that it is not used."""
        roles = self.study.roles
        constant = [column for column in roles.features if column not in self.features]
        reasons = dict(roles.ignored) | dict.fromkeys(constant, ExclusionReason.CONSTANT)
        return {column: reason.value for column, reason in reasons.items()}

    @property
    def read_as(self) -> dict[Hashable, str]:
        """Whether each feature is a "number", a "category", a "formula" or "smiles"."""
        table = self.study.user_table
        substances = table.roles.substances | table.roles.named_substances
        return {
            name: substances.get(name, "number" if table.is_numeric(name) else "category")
            for name in self.features
        }

    @property
    def remarks(self) -> list[str]:
        """Notes on how the table was read, such as the rows that were skipped."""
        return list(self.study.remarks)

    @property
    def table(self) -> pd.DataFrame:
        """A copy of the table, with the results recorded so far."""
        return self.study.user_frame.copy()

    @property
    def has_model(self) -> bool:
        """Whether enough is measured to predict. Until then, `ask` is space-filling."""
        return self.study.has_model

    @property
    def model(self) -> BMAModel:
        """The model average. Its inputs are the features in the unit cube, one-hot for text,
        and then any descriptors and earlier campaigns' predictions. Its outputs are warped by the
        `scales`."""
        return self.study.surrogate.model

    @property
    def weights(self) -> pd.DataFrame:
        """For each measured column, the weight of each kind of effect (rows); or, with feature
        sets, knowledge or descriptors, of each of those."""
        return self.study.surrogate.weights

    @property
    def coefficients(self) -> pd.DataFrame:
        """The posterior mean, sd and 95% interval of each `Formula`'s coefficients, if it holds."""
        return self.study.surrogate.coefficients

    @property
    def trust(self) -> pd.DataFrame:
        """For each earlier campaign and target, the features in common and the `trust`: how well
        its results are expected to correlate with the truth here, or NaN without a model."""
        source_models = self.study.initial_data.source_models
        if self.has_model:
            correlations = self.study.surrogate.compute_task_correlations()
        else:
            correlations = [float("nan")] * len(source_models)
        rows = [
            (model.task_name, model.target, correlation, model.shared_features)
            for model, correlation in zip(source_models, correlations, strict=True)
        ]
        return pd.DataFrame(rows, columns=["earlier", "target", "trust", "shared_features"])

    @property
    def scales(self) -> dict[Hashable, OutcomeWarping]:
        """The output warping of each measured column. Its `back` gives the table's units."""
        warpings = dict(zip(self.study.output_columns, self.study.surrogate.warpings, strict=True))
        return {name: warpings[name] for name in self.study.measured_columns}

    @property
    def suspects(self) -> pd.DataFrame:
        """The rows whose result is an outlier that no replicate has confirmed, or that its
        replicates contradict. An unconfirmed one still counts for that design."""
        rows = self.study.surrogate.list_suspect_rows() if self.has_model else []
        return self.study.user_frame.iloc[rows].copy()

    @property
    def ref_point(self) -> pd.Series | None:
        """For a trade-off, the values or distances from which hypervolume is counted."""
        settings = self.study.settings
        if not any(settings.signs) or len(self.targets) == 1 or settings.objective_weights:
            return None
        if settings.reference_point:
            return pd.Series(settings.reference_point, dtype=float)
        point = self.study.selector.ref_point
        return pd.Series(point) if len(point) > 1 else None

    def ask(self, n: int = 1) -> pd.DataFrame:
        r"""Suggest the `n` experiments to run next, best first. The table is not changed.

        Returns:
            Their rows, with `<target>_mean` and `<target>_sd` for the prediction, and `score`:
            how much each is expected to improve the final choice beyond those above it, in the
            target's units. `chance_to_beat_best` is that of being truly and strictly better than
            the best feasible measured design, or NaN if there is none. With windows or outcome
            constraints, `chance_feasible` is that of meeting them. `reason` says it in words. A
            replicate of a design without an open row has the measured row's label.
        """
        if check_count("n", n) > POLICY.max_batch_size:
            raise InputError(f"n is {n}; the limit is {POLICY.max_batch_size} experiments at once.")
        state = self.study
        designs, scores = state.select_batch(n)
        rows = state.data.get_rows_to_run(designs)
        self._suggested_replicate_rows += rows[~state.data.is_open_row[rows]].tolist()
        return state.format_suggestions(designs, scores)

    def tell(self, results: pd.DataFrame | pd.Series) -> None:
        r"""Record results, or raise an `InputError` and record none.

        Rows are matched by the id column if the results have it, and otherwise by their labels.
        A new id or label adds a row, and needs the feature columns too. A measurement is never
        overwritten: give a replicate a new label, unless it is that of a suspect result, which
        `tell` adds as a new row by itself. Other columns, such as notes, are kept.
        """
        state = self.study
        requests = ReplicateRequests(state.list_unconfirmed_rows, self._suggested_replicate_rows)
        table = merge_results(state.user_table, results, state.settings.id, requests)
        self.study = CampaignState(parse_campaign_table(table, state.settings), state.settings)

    def predict(self) -> pd.DataFrame:
        """Predict `<target>_mean` and `<target>_sd` of every row, without measurement noise."""
        state = self.study
        predictions = state.surrogate.predict(state.data.X[state.data.design_of_user_row])
        return pd.DataFrame(predictions, state.user_frame.index)

    def recommend(self) -> pd.DataFrame:
        """Return the row that is best on average, measured or not, with its prediction.

        With several targets, all the rows whose predictions no other row beats in every target.
        `chance_best` is the chance that it truly is the best, or one of those; tied designs split
        it equally. `chance_feasible` is the chance of meeting any windows and outcome constraints.

        With `contexts`, a row has only the conditions. Its prediction is that of their mean or
        their worst context, and `<target>_mean[<context>]` is that in each context.
        """
        state = self.study
        rows = state.format_leading_actions(challenger_count=0)
        if not state.settings.contexts:
            return rows
        grid = state.predict_by_context(state.selector.recommend_designs())
        by_context = {
            get_output_name(f"{name}[{label}]", state.user_columns): values
            for name in (get_statistic_name(column, "mean") for column in state.output_columns)
            for label, values in zip(grid.labels, grid.predictions[name].T, strict=True)
        }
        return pd.concat([rows, pd.DataFrame(by_context, rows.index)], axis=1)

    def rivals(self, n: int = 3) -> pd.DataFrame:
        """Return up to `n` other rows that are the likeliest to be the best, as in `recommend`."""
        rows = self.study.format_leading_actions(check_count("n", n))
        rows = rows.iloc[len(self.study.selector.recommend_designs()) :]
        return rows[rows[get_output_name("chance_best", self.study.user_columns)] > 0]

    def effects(self, target: Hashable = None) -> pd.DataFrame:
        r"""Estimate each feature's effect on a measured column, by default the first target.

        Returns:
            By feature, the largest first: its `share` of the variation over the allowed designs
            (the first-order Sobol index), its 90% interval, and the total-effect index
            `with_interactions`. The last is NaN for a numeric feature that cannot change without
            others, and the indices of such features overlap. Constant results give indices of 0.
        """
        return self._get_sensitivity_analysis(target).sobol_indices.copy()

    def interactions(self, target: Hashable = None) -> pd.DataFrame:
        """Return the strongest pairs of features, with their second-order Sobol index `share`."""
        return self._get_sensitivity_analysis(target).interactions.copy()

    def profile(self, feature: Hashable, target: Hashable = None) -> pd.DataFrame:
        """By the values or levels of a feature, the mean prediction over the allowed designs:
        `<target>_mean`, `_sd`, `_5%` and `_95%`, of one measured column or of each."""
        name = resolve_column(feature, self.features)
        targets = self.study.output_columns if target is None else [target]
        analyses = map(self._get_sensitivity_analysis, targets)
        return pd.concat([analysis.compute_profile(name) for analysis in analyses], axis=1)

    def _get_sensitivity_analysis(self, target: Hashable) -> SensitivityAnalysis:
        columns = self.study.output_columns
        target = self.targets[0] if target is None else resolve_column(target, columns)
        return self.study.get_sensitivity_analysis(target)

    def remaining_mocu(self) -> float:
        """How much better than `recommend()` the best row is expected to be, in target units.

        With several targets, the hypervolume that the true front is expected to add. It assumes
        that unmeasured designs resemble the measured ones, so the true regret can be far larger.
        """
        return self.study.selector.remaining_mocu

    def should_continue(self) -> bool:
        """Test whether some next batch, of 1 to 16 runs, is expected to gain more than it costs.

        The gain is that of `ask`, times `unit_value`. Until there is a model, it is taken to.

        Raises:
            InputError: Without the settings `cost` and `unit_value`, or if no cost is stated.
        """
        state = self.study
        if state.settings.unit_value is None:
            raise InputError("should_continue needs the settings cost and unit_value.")
        if not (self.has_model and state.count_available()):
            return state.count_available() > 0
        if state.next_batch_value is None:
            raise InputError(f"should_continue needs a cost, but {state.settings.cost!r} is empty.")
        return state.next_batch_value.is_profitable

    def save(self, path: str | PathLike[str]) -> None:
        """Write the table and the settings as JSON.

        Only an earlier save is ever replaced, and only if this campaign has seen its results.
        """
        self._seen_digests.add(storage.save_state(self.study, path, self._seen_digests))

    @classmethod
    def load(cls, path: str | PathLike[str], knowledge: Sequence[Knowledge] | None = None) -> Self:
        """Read what `save` wrote. Give `knowledge` again if it had Python functions or priors."""
        campaign = cls.__new__(cls)
        campaign.study, digest = storage.load_state(path, knowledge)
        campaign._seen_digests = {digest}
        return campaign
