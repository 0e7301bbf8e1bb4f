"""The current decision: the robust action, and its expected regret."""

from typing import Unpack

from botorch.models.model import Model
from torch import Tensor

from botorch_mocu.acquisition.options import DecisionOptions, build_problem


def robust_action(
    model: Model, actions: Tensor | None = None, **options: Unpack[DecisionOptions]
) -> Tensor:
    r"""Find `argmax_a E[f(a)]`: the action to choose if no more experiments are run.

    Args:
        model: A `BMAModel`, or a fitted Gaussian GP.
        actions: An `A x d` table, unless `options` has `bounds`.
        **options: See `DecisionOptions`.

    Returns:
        A tensor of `d` values: a row of `actions`, or a point within `bounds`.

    Raises:
        InputError: If the best action meets `constraints` with a probability below 0.001.
    """
    return build_problem(model, actions, **options).recommend_actions()[0]


def remaining_mocu(
    model: Model,
    actions: Tensor | None = None,
    *,
    num_samples: int | None = None,
    **options: Unpack[DecisionOptions],
) -> Tensor:
    r"""Estimate the mean objective cost of uncertainty: `E[max_a f(a)] - max_a E[f(a)]`.

    It is the expected regret of `robust_action` under the model. It assumes that unmeasured
    designs resemble the measured ones, so the actual regret can be many times larger. It is
    estimated from joint posterior samples, and in a box also from gradient ascents of sample paths.

    Args:
        model: A `BMAModel`, or a fitted Gaussian GP.
        actions: An `A x d` table, unless `options` has `bounds`.
        num_samples: The number of joint posterior samples. By default, 2,048.
        **options: See `DecisionOptions`.

    Returns:
        A scalar tensor, in the units of `Y`.
    """
    return build_problem(model, actions, **options).estimate_remaining_mocu(num_samples)
