"""Policies that select the next experiment or batch of experiments."""

from collections.abc import Callable

import torch
from torch import Tensor

from botorch_mocu.decision.belief import Belief, Index, ScoreFunction
from botorch_mocu.decision.measures import Measure, Soft
from botorch_mocu.decision.planning import planned_mocu
from botorch_mocu.exceptions import InputError
from botorch_mocu.numerics.optimize import run_pattern_search
from botorch_mocu.support.checks import check_count

#: A name from `POLICIES`, or a measure such as `Soft(k)` or `Weighted(c)` to minimise.
Policy = str | Measure
#: An index into the problem's experiments or, with `experiment_bounds`, a `d`-dim tensor.
Selection = Index | Tensor

POLICIES = ("mocu", "entropy", "exploitation", "random")

# Smaller relative differences between scores are rounding errors, and count as ties.
_TIE_TOLERANCE = 1e-9
# Pattern search iterations that refine an experiment. Few, since each evaluates the lookahead.
_BASE_REFINEMENT_ITERATIONS = 3
# Additional iterations per dimension, since an iteration moves in one direction only.
_REFINEMENT_ITERATIONS_PER_DIMENSION = 3
# Reduces a hash to the non-negative 64-bit integers, which every generator accepts as a seed.
_SEED_MODULUS = 2**63


def _build_mocu_score(
    belief: Belief, pending: Tensor | None, measure: Measure | None
) -> ScoreFunction:
    """Build the negated expected remaining MOCU, given `n x d` pending experiments."""
    return lambda X: -belief.expected_remaining_mocu(X, pending=pending, measure=measure)


def _select_mocu_score(
    belief: Belief, is_available: Tensor, pending: Tensor | None
) -> tuple[ScoreFunction, Tensor]:
    """Select MOCU as the score or, if no experiment reduces it, soft MOCU or else information.

    Args:
        belief: The current posterior.
        is_available: The `E`-dim mask of the experiments that can be selected.
        pending: `n x d` experiments whose outcomes will also have been observed, or None.

    Returns:
        The score function, and its `E` values at `belief.experiments`.
    """
    current_mocu = belief.mocu_after(pending)
    score_function = _build_mocu_score(belief, pending, None)
    scores = score_function(None)
    if current_mocu == 0 or (-scores[is_available] < current_mocu * (1 - _TIE_TOLERANCE)).any():
        return score_function, scores
    if current_mocu.isfinite() and belief.has_finite_actions:
        soft_measure = Soft(1 / current_mocu.item())
        score_function = _build_mocu_score(belief, pending, soft_measure)
        scores = score_function(None)
        gains = belief.mocu_after(pending, soft_measure) + scores[is_available]
        if (gains > current_mocu * _TIE_TOLERANCE).any():
            return score_function, scores
    return belief.information, belief.information()


def _score_experiments(
    belief: Belief, policy: Policy, is_available: Tensor
) -> tuple[ScoreFunction | None, Tensor]:
    """Return the score function of `policy` (None for "random") and the `E` scores."""
    if policy == "mocu":
        return _select_mocu_score(belief, is_available, None)
    if callable(policy):
        score_function = _build_mocu_score(belief, None, policy)
    elif policy in belief.guides:
        score_function = belief.guides[policy]
    elif policy == "random":
        return None, is_available.double()
    else:
        names = ("mocu", *belief.guides, "random")
        raise InputError(f"policy must be one of {names}, got {policy!r}.")
    return score_function, score_function(None)


def _refine_experiment(belief: Belief, score_function: ScoreFunction, start: Tensor) -> Tensor:
    """Maximise the score in `experiment_bounds` by pattern search from a `d`-dim `start`."""
    d = len(start)
    half_spacing = len(belief.experiments) ** (-1 / d) / 2
    bounds = belief.experiments[:2]  # The first two candidates are the lower and upper bounds.
    num_iterations = _BASE_REFINEMENT_ITERATIONS + _REFINEMENT_ITERATIONS_PER_DIMENSION * d
    experiments, _ = run_pattern_search(
        lambda X: -score_function(X[0])[None], start[None], bounds, half_spacing, num_iterations
    )
    return experiments[0]


@torch.no_grad()
def build_selector(belief: Belief, policy: Policy, horizon: int = 1) -> Callable[[int], Selection]:
    """Run the deterministic part of `choose_experiment`, so that several seeds can reuse it.

    Args:
        belief: The current posterior.
        policy: See `choose_experiment`.
        horizon: The number of experiments to plan for.

    Returns:
        A function that maps a seed to the selected experiment.
    """
    is_eligible = belief.available()
    bounds = belief.experiment_bounds
    if check_count("horizon", horizon) > 1 and policy != "mocu":
        raise InputError(f"horizon={horizon} requires policy='mocu', got {policy!r}.")
    score_function, scores = _score_experiments(belief, policy, is_eligible)
    if horizon > 1:
        # The one-step scores only break ties between optimal plans, so they are not refined.
        plan_values = planned_mocu(belief, horizon)
        is_eligible = is_eligible & (plan_values <= plan_values.min() * (1 + _TIE_TOLERANCE))
        score_function = None
    best_score = scores[is_eligible].max()
    tie_threshold = best_score - _TIE_TOLERANCE * best_score.abs().nan_to_num(0, 0)
    tied_indices = (is_eligible & (scores >= tie_threshold)).nonzero()[:, 0]
    if policy == "mocu" or callable(policy):  # Only the baselines break ties at random.
        tied_indices = tied_indices[scores[tied_indices].argmax()][None]
    if bounds is not None and policy != "random":
        experiment = belief.experiments[tied_indices[0]]
        if score_function is not None:
            experiment = _refine_experiment(belief, score_function, experiment)
        return lambda seed: experiment

    def select_experiment(seed: int) -> Selection:
        generator = torch.Generator().manual_seed(hash((seed, len(belief.history))) % _SEED_MODULUS)
        if bounds is not None:
            unit_X = torch.rand(bounds.shape[1], generator=generator).to(bounds)
            return bounds[0].lerp(bounds[1], unit_X)
        is_tied = torch.zeros_like(is_eligible).index_fill(0, tied_indices, True)
        return Index(torch.multinomial(is_tied.double().cpu(), 1, generator=generator))

    return select_experiment


def choose_experiment(
    belief: Belief, policy: Policy = "mocu", seed: int = 0, *, horizon: int = 1
) -> Selection:
    r"""Select the next experiment.

    Args:
        belief: The current posterior.
        policy: "mocu" minimises the expected remaining MOCU or, if no experiment reduces that,
            soft MOCU. "entropy" maximises the mutual information with the model, regardless of
            the decision. "exploitation" tests the current robust action. "random" is uniform.
            `Soft(k)` and `Weighted(c)` minimise those measures.
        seed: The seed of "random" and of the other baselines' tie-breaking. It is combined with
            the length of the history, so one seed gives a new draw after each update.
        horizon: For "mocu", the number of experiments to plan for. See `planned_mocu`.

    Returns:
        The experiment's `Index` or, with `experiment_bounds`, a `d`-dim tensor.
    """
    return build_selector(belief, policy, horizon)(seed)


@torch.no_grad()
def choose_batch(belief: Belief, q: int) -> Tensor:
    r"""Select a batch of experiments that jointly minimises the expected remaining MOCU.

    Selection is sequential greedy, followed by one exchange pass in which each of the first
    `q - 1` experiments is selected again given all the others.

    Args:
        belief: The current posterior.
        q: The batch size.

    Returns:
        A `q x d` tensor.
    """
    is_available = belief.available()
    if check_count("q", q) > is_available.sum() and not belief.problem.repeatable:
        raise InputError(f"q is {q}, but only {int(is_available.sum())} experiments can be run.")
    batch: dict[int, Tensor] = {}
    for index in [*range(q), *range(q - 1)]:
        previous = batch.pop(index, None)
        pending = torch.stack(list(batch.values())) if batch else belief.experiments[:0]
        is_eligible = is_available
        if not belief.problem.repeatable:
            is_not_pending = (belief.experiments.unsqueeze(1) != pending).any(-1).all(-1)
            is_eligible = is_available & is_not_pending
        score_function, scores = _select_mocu_score(belief, is_eligible, pending)
        experiment = belief.experiments[scores.where(is_eligible, -torch.inf).argmax()]
        if belief.experiment_bounds is not None:
            if previous is not None and score_function(previous[None])[0] > scores.max():
                experiment = previous
            experiment = _refine_experiment(belief, score_function, experiment)
        batch[index] = experiment
    return torch.stack([batch[index] for index in range(q)])
