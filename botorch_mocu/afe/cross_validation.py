"""Cross-validating the whole search, which estimates its error and rejects spurious formulas."""

import math
from dataclasses import replace

import torch

from botorch_mocu.afe.problem import DescriptorProblem
from botorch_mocu.afe.search import DescriptorSearch, ProgressCallback
from botorch_mocu.afe.selection import SelectionResult, select_model
from botorch_mocu.afe.settings import SearchSettings
from botorch_mocu.afe.tasks import EXACT_LOSS, RegressionTask
from botorch_mocu.numerics.sampling import shuffle_rows

# Each fold repeats the search; more folds cost time, and fewer bias the error upward.
FOLD_COUNT = 5
# The fraction of a time limit given to the main search; the folds split the remainder.
MAIN_SEARCH_TIME_FRACTION = 0.8
# The minimum budget of a fold, so that it can get past the first exhaustive layers.
MIN_FOLD_EVALUATIONS = 500_000
# The cap on a fold's budget after a short main search, which bounds the validation time.
MAX_FOLD_EVALUATIONS = 2_000_000
# After a long main search, the cap rises to that search's evaluations divided by this.
FOLD_BUDGET_DIVISOR = 10
# Limits a fold's exhaustive layers, so that screening them does not use its whole budget.
EVALUATIONS_PER_LAYER_FEATURE = 40


def select_validated_model(
    problem: DescriptorProblem, settings: SearchSettings, callback: ProgressCallback
) -> SelectionResult:
    """Select a formula, and keep it only if the search beats a constant in cross-validation.

    An exact regression fit needs no validation, and an interrupted search gets none. A classifier
    is shrunk toward the constant model to calibrate its probabilities.

    Returns:
        The result of `select_model`, with `validation_error` and `baseline_error` in its model.
    """
    main_settings = replace(settings, time_limit=MAIN_SEARCH_TIME_FRACTION * settings.time_limit)
    result = select_model(problem, main_settings, callback)
    task = problem.task
    model = result.model
    pareto_front = result.pareto_front
    is_exact = result.loss < EXACT_LOSS and isinstance(task, RegressionTask)
    needs_validation = bool(model.expressions) and not is_exact
    is_interrupted = result.search.is_interrupted

    fold_settings = _create_fold_settings(settings, result.search)
    order = shuffle_rows(torch.arange(problem.row_count), settings.seed + 1)
    predictions = torch.zeros_like(task.y)
    baseline = torch.zeros_like(task.y)
    for fold in range(min(FOLD_COUNT, problem.row_count)):
        test_indices = order[fold::FOLD_COUNT]
        test_columns = problem.columns[:, test_indices]
        train_problem = problem.select_rows(order[~torch.isin(order, test_indices)].sort().values)
        baseline[test_indices] = train_problem.fit_model([]).predict(test_columns)
        if needs_validation and not is_interrupted:
            fold_model = select_model(train_problem, fold_settings, callback).model
            predictions[test_indices] = fold_model.predict(test_columns)
    baseline_error = task.compute_error(baseline)

    if is_exact:
        error = model.training_error
    elif needs_validation and is_interrupted:
        error = math.nan
    elif needs_validation and (factor := task.estimate_shrinkage_factor(predictions, baseline)):
        constant = float(baseline.mean())
        model = model.shrink_to_constant(factor, constant)
        pareto_front = [other.shrink_to_constant(factor, constant) for other in pareto_front]
        error = task.compute_error(baseline.lerp(predictions, factor))
    else:
        model = problem.fit_model([])
        error = baseline_error
    model = replace(model, validation_error=error, baseline_error=baseline_error)
    return result._replace(model=model, pareto_front=pareto_front)


def _create_fold_settings(settings: SearchSettings, search: DescriptorSearch) -> SearchSettings:
    """Give a fold twice the evaluations that the main `search` took to reach its best cost."""
    budget = min(
        max(MIN_FOLD_EVALUATIONS, 2 * search.evaluations_at_best),
        max(MAX_FOLD_EVALUATIONS, search.evaluation_count / FOLD_BUDGET_DIVISOR),
    )
    return replace(
        settings,
        max_evaluations=min(budget, settings.max_evaluations),
        max_layer_size=min(settings.max_layer_size, int(budget) // EVALUATIONS_PER_LAYER_FEATURE),
        time_limit=(1 - MAIN_SEARCH_TIME_FRACTION) * settings.time_limit / FOLD_COUNT,
    )
