"""Selecting the formula with the highest posterior probability among a search's results."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from botorch_mocu.afe.beam_search import BeamSearch
from botorch_mocu.afe.description_length import compute_capped_length, compute_description_length
from botorch_mocu.afe.expressions import Expression, compute_total_complexity
from botorch_mocu.afe.linear_model import LinearModel, compute_standard_errors
from botorch_mocu.afe.problem import DescriptorProblem
from botorch_mocu.afe.search import SEED_SET_COUNT, DescriptorSearch, ProgressCallback
from botorch_mocu.afe.settings import SearchSettings
from botorch_mocu.afe.tasks import EXACT_LOSS, RegressionTask

# The time and memory per candidate grow with the rows, so the search uses a subsample.
MAX_SEARCH_ROWS = 512
# Selection compares few candidates, so it can afford a larger subsample.
MAX_SELECTION_ROWS = 4096
# The nats by which a long constant-free formula must beat the best short one to replace it.
LONG_FORMULA_MARGIN = 2.0
# When no short formula fits, length says little about accuracy, and gets this reduced weight.
LONG_FORMULA_LENGTH_WEIGHT = 0.2
# The long formulas whose extrapolation is probed; each costs one fit.
LONG_FORMULA_SHORTLIST_SIZE = 12
# The relative loss reduction for which a more complex formula enters the Pareto front.
MIN_FRONT_IMPROVEMENT = 1e-6

DescriptorSet = tuple[Expression, ...]


class SelectionResult(NamedTuple):
    """The outcome of a search."""

    model: LinearModel
    pareto_front: list[LinearModel]  # Training loss against complexity, the simplest first.
    search: DescriptorSearch
    loss: float  # The relative loss of `model`.


def select_model(
    problem: DescriptorProblem, settings: SearchSettings, callback: ProgressCallback
) -> SelectionResult:
    """Run a search on a subsample of the rows, and select among its results on a larger one."""
    search_problem = problem.sample_rows(MAX_SEARCH_ROWS, settings.seed)
    search_task = search_problem.task
    search = DescriptorSearch(
        search_problem.build_primary_features(), search_task, settings, callback
    )
    column_count = search.columns.size
    if not (column_count and search_task.y.max() > search_task.y.min()):
        constant_model = problem.fit_model([])
        return SelectionResult(constant_model, [constant_model], search, 1.0)
    search.run()

    sample = problem.sample_rows(MAX_SELECTION_ROWS, settings.seed)
    archived = search.archive.list_candidates()
    candidates = list(dict.fromkeys(tuple(candidate.expressions) for candidate in archived))
    losses = {trees: sample.compute_loss(trees) for trees in candidates}
    data_costs = {
        trees: sample.task.compute_data_cost(losses[trees], len(trees)) for trees in candidates
    }
    lengths = {trees: compute_description_length(trees, column_count) for trees in candidates}
    candidates.sort(key=lambda trees: data_costs[trees] + lengths[trees])
    selected = candidates[0]
    cost = data_costs[selected] + lengths[selected]
    loss = losses[selected]
    has_intercept = True
    sqrt_weights = torch.ones_like(sample.task.y)

    beam_search = search.beam_search
    if beam_search is not None:
        formulas = [fit.formula for fit in beam_search.beam]
        if sample.row_count > MAX_SEARCH_ROWS:
            beam_search = BeamSearch(sample.build_primary_features(), sample.task.y, settings, None)
        beam_search.finalize_beam(formulas, candidates[:SEED_SET_COUNT])
        best_fit = min(
            beam_search.beam,
            key=lambda fit: fit.cost + sample.compute_extrapolation_penalty(fit.expressions),
        )
        if loss >= EXACT_LOSS or best_fit.loss < EXACT_LOSS:
            selected = best_fit.expressions
            cost = best_fit.cost
            loss = best_fit.loss
            has_intercept = best_fit.formula.has_intercept
            sqrt_weights = beam_search.sqrt_weights
        for fit in beam_search.beam:
            losses[fit.expressions] = sample.compute_loss(fit.expressions)

    is_weighted = not bool((sqrt_weights == 1).all())
    if beam_search is not None and selected and loss >= EXACT_LOSS and not is_weighted:
        capped_costs = (
            data_costs[trees] + compute_capped_length(trees, column_count) for trees in candidates
        )
        if any(capped_cost < cost - LONG_FORMULA_MARGIN for capped_cost in capped_costs):
            relaxed_costs = {
                trees: data_costs[trees] + LONG_FORMULA_LENGTH_WEIGHT * lengths[trees]
                for trees in candidates
            }
            selected = _select_long_formula(sample, relaxed_costs)
            loss = losses[selected]
            has_intercept = True

    if is_weighted:  # The weights exist only for the rows of the sample.
        model = sample.fit_model(selected, has_intercept, sqrt_weights)
    else:
        model = problem.fit_model(selected, has_intercept)
    if isinstance(problem.task, RegressionTask):
        standard_errors = compute_standard_errors(
            model, sample.columns, sample.task.y, has_intercept, sqrt_weights
        )
        model = replace(model, standard_errors=standard_errors)
    pareto_front = [problem.fit_model(trees) for trees in _find_pareto_front(losses)]
    return SelectionResult(model, pareto_front, search, loss)


def _select_long_formula(
    problem: DescriptorProblem, costs: dict[DescriptorSet, float]
) -> DescriptorSet:
    """Select among the lowest-cost sets after adding their extrapolation penalties."""
    shortlist = sorted(costs, key=costs.__getitem__)[:LONG_FORMULA_SHORTLIST_SIZE]
    return min(
        shortlist, key=lambda trees: costs[trees] + problem.compute_extrapolation_penalty(trees)
    )


def _find_pareto_front(losses: dict[DescriptorSet, float]) -> list[DescriptorSet]:
    """Find the sets that have a lower loss than every simpler set, the simplest first."""
    front = []
    min_loss = math.inf
    for trees in sorted(losses, key=lambda trees: (compute_total_complexity(trees), losses[trees])):
        loss = max(losses[trees], EXACT_LOSS)
        if loss < min_loss * (1 - MIN_FRONT_IMPROVEMENT):
            min_loss = loss
            front.append(trees)
    return front
