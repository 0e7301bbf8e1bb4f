"""Gradient refinement of hyperparameter samples, for data that importance sampling cannot match."""

from collections.abc import Sequence

import torch
from torch import Tensor

from botorch_mocu.models.sampled.hyperprior import HyperparameterSamples
from botorch_mocu.models.sampled.kernel import FeatureLayout
from botorch_mocu.models.sampled.likelihood import MarginalLikelihood

# The prior sds of the changes in the log parameters, which limit how far a sample is displaced.
JOINT_LENGTHSCALE_SD = 2  # Of a feature's inverse squared lengthscale, as its relevance changes.
JOINT_VARIANCE_SD = 1.3  # Of its main effect and slope, in the same change.
LENGTHSCALE_SD = 0.8  # Of its inverse squared lengthscale alone.
MAIN_EFFECT_SD = 0.7  # Of its main effect alone.
GLOBAL_SD = 1.2  # Of all parameters of one kind together.
RESIDUAL_SD = 2  # Of the residual variance, which many observations can show to be far off.

# Adam, with short averaging windows because it takes only tens of steps.
LEARNING_RATE = 0.4  # In prior sds.
GRADIENT_AVERAGING_RATE = 0.5  # `1 - beta_1`.
SQUARE_AVERAGING_RATE = 0.2  # `1 - beta_2`.
ADAM_EPSILON = 0.5  # Large, so that parameters with weak gradients stay near their samples.

# More observations and more features put the optimum further from the samples.
MIN_STEP_COUNT = 8
OBSERVATIONS_PER_EXTRA_STEP = 16
FEATURES_PER_EXTRA_STEP = 6
MAX_COUNTED_FEATURES = 100  # Bounds the run time on wide tables.


def refine_hyperparameters(
    samples: HyperparameterSamples,
    layout: FeatureLayout,
    likelihoods: Sequence[MarginalLikelihood],
    block_count: int,
) -> tuple[HyperparameterSamples, Tensor]:
    """Take Adam steps toward the MAP estimate under a normal prior centered on each sample.

    The samples therefore remain diverse in the directions that the data do not constrain.

    Args:
        samples: The `M` initial samples.
        layout: The features.
        likelihoods: The likelihoods of some blocks of the observations, used as minibatches.
        block_count: The number of blocks in all the observations.

    Returns:
        The refined samples, and the `M` negative log priors of their displacements.
    """
    initial = samples.log_parameters
    directions = _build_search_directions(layout, initial)
    step_count = (
        MIN_STEP_COUNT
        + len(likelihoods[0]) // OBSERVATIONS_PER_EXTRA_STEP
        + min(layout.feature_count, MAX_COUNTED_FEATURES) // FEATURES_PER_EXTRA_STEP
    )
    displacement = initial.new_zeros(len(initial), len(directions))
    first_moment = torch.zeros_like(displacement)
    second_moment = torch.zeros_like(displacement)
    for step in range(1, step_count + 1):
        likelihood = likelihoods[step % len(likelihoods)]
        current = samples._replace(log_parameters=initial + displacement @ directions)
        gradient = likelihood.compute_gradient(current) @ directions.T
        gradient = block_count * gradient - displacement
        first_moment = first_moment.lerp(gradient, GRADIENT_AVERAGING_RATE)
        second_moment = second_moment.lerp(gradient.square(), SQUARE_AVERAGING_RATE)
        step_size = LEARNING_RATE / (1 - (1 - GRADIENT_AVERAGING_RATE) ** step)
        gradient_rms = (second_moment / (1 - (1 - SQUARE_AVERAGING_RATE) ** step)).sqrt()
        displacement = displacement + step_size * first_moment / (gradient_rms + ADAM_EPSILON)
    refined = samples._replace(log_parameters=initial + displacement @ directions)
    return refined, displacement.square().sum(-1) / 2


def _build_search_directions(layout: FeatureLayout, log_parameters: Tensor) -> Tensor:
    """Build the `K x (T + 1)` changes of `M x (T + 1)` log parameters, each of one prior sd."""
    identity = torch.eye(log_parameters.shape[1]).to(log_parameters)
    lengthscales, main_effects, slopes, _, matern, residual = identity.split(
        [*layout.parameter_counts, 1]
    )
    kinds = lengthscales, main_effects, slopes, matern
    global_directions = torch.cat([kind.sum(0, keepdim=True) for kind in kinds])
    joint = JOINT_LENGTHSCALE_SD * lengthscales + JOINT_VARIANCE_SD * main_effects
    joint[: layout.numeric_count] += JOINT_VARIANCE_SD * slopes
    # The directions of a categorical feature include its descriptors. Those of a descriptor change
    # its fraction of the group.
    membership = torch.eye(layout.feature_count).to(log_parameters)
    membership[layout.parents, torch.arange(layout.feature_count, device="cpu")] = 1
    return torch.cat(
        [
            membership @ joint,
            LENGTHSCALE_SD * (membership @ lengthscales),
            MAIN_EFFECT_SD * (membership @ main_effects),
            GLOBAL_SD * global_directions,
            RESIDUAL_SD * residual,
        ]
    )
