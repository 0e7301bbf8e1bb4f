"""A decision whose expected utility has to be sampled, since it is not linear in the outputs."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from botorch.models.model import Model
from botorch.models.transforms.input import AppendFeatures, InputPerturbation, InputTransform
from botorch.models.transforms.outcome import OutcomeTransform
from gpytorch.models import ExactGP
from torch import Tensor

from botorch_mocu.acquisition.actions import draw_joint_samples
from botorch_mocu.acquisition.actions.box import generate_raw_samples
from botorch_mocu.acquisition.actions.utility import MIN_DIVISOR
from botorch_mocu.exceptions import UnsupportedInputError
from botorch_mocu.models.bma.to_ensembles import build_ensembles
from botorch_mocu.models.ensemble.conditioning import FantasyPosteriors, OutcomePredictive
from botorch_mocu.models.ensemble.contexts import Contexts
from botorch_mocu.models.ensemble.ensemble import Ensemble, select_member_indices
from botorch_mocu.models.gp.copying import copy_frozen
from botorch_mocu.models.gp.inspection import count_outputs, get_submodels, has_linear_outcomes
from botorch_mocu.numerics.linalg import compute_scaled_cholesky
from botorch_mocu.numerics.sampling import draw_midpoint_sobol, draw_sobol_normal, thin_ranking
from botorch_mocu.space import BoxSpace

# The posterior samples per expected utility: more lower the noise in its argmax, at linear cost.
NUM_INNER_SAMPLES = 128
# Members are sampled by this power of their weights, so that more of them are represented.
PROPOSAL_EXPONENT = 0.5
# Gains come from rare outcomes, so the outcomes' proposal sds exceed 1 by this much in total.
OUTER_SD_INFLATION = 0.8
# Bounds the memory of the inner samples when all actions are evaluated.
ACTION_CHUNK_SIZE = 4096
# Bounds the memory of the joint samples for the remaining MOCU.
MAX_SAMPLED_ACTIONS = 2048
# The optimizer's budget in a box. Each evaluation needs inner samples, so it is small.
NUM_RESTARTS = 8
MAXITER = 50
# The fixed actions of a box, near each maximizer and elsewhere: accuracy against time.
LOCAL_ACTIONS_PER_MAXIMIZER = 16
NUM_GLOBAL_ACTIONS = 128
# The sds of the local offsets, as fractions of each side, cover small and moderate shifts.
MIN_LOCAL_RADIUS = 0.01
MAX_LOCAL_RADIUS = 0.2


def has_one_to_many_transform(model: Model) -> bool:
    """Test whether an input transform expands each design into several, for a risk measure."""
    return any(
        isinstance(module, InputPerturbation | AppendFeatures) and not module.transform_on_train
        for module in model.modules()
    )


class _BaseSamples(NamedTuple):
    """The `m x S` member indices, `m x S x n` normals and `S` log weights of `S` samples."""

    members: Tensor
    normals: Tensor
    log_weights: Tensor


class NonlinearDecision:
    """The problem `max_a E[objective(f(a), a)]` for an arbitrary objective.

    Attributes:
        X: The `A x d` fixed actions.
        output_indices: The indices of all `m` outputs of the model.
        map_to_action: Maps `b x q x d` experiments to one extra action each, if there are any.
    """

    @torch.no_grad()
    def __init__(
        self,
        model: Model,
        objective: Callable[[Tensor, Tensor], Tensor],
        actions: Tensor | BoxSpace,
        map_to_action: Callable[[Tensor], Tensor] | None,
        seed: int,
        train_X: Tensor | None,
        contexts: Contexts | None = None,
    ) -> None:
        """Take a snapshot of `model`, and discretize a box.

        Args:
            model: A GP or a model average, perhaps with nonlinear or one-to-many transforms.
            objective: Maps `S x b x (A w) x m` samples and `b x A x d` actions to `S x b x A`
                values. A one-to-many transform expands each action into `w` points.
            actions: An `A x d` table, or a box.
            map_to_action: Maps `b x q x d` experiments to `b x q x d` extra actions.
            seed: The seed of all quasi-random samples.
            train_X: The `n x d` training inputs, if the model has any.
            contexts: The contexts over which the objective is averaged.
        """
        X = generate_raw_samples(actions, None, seed) if isinstance(actions, BoxSpace) else actions
        self.X = X
        self.map_to_action = map_to_action
        self._objective = objective
        self._seed = seed
        self._contexts = contexts
        self._placeholder_X = (X if train_X is None else train_X)[None, :1]

        # The ensembles describe the Gaussian process between the input and outcome transforms.
        latent_model = copy_frozen(model.eval())
        self._output_counts: list[int] = []
        self._outcome_transforms: list[OutcomeTransform | None] = []
        for gp in get_submodels(latent_model):
            self._output_counts.append(count_outputs(gp))
            transform = None if has_linear_outcomes(gp) else gp._modules.pop("outcome_transform")
            self._outcome_transforms.append(transform)
        self._input_transform = None
        if has_one_to_many_transform(model):
            self._input_transform = _pop_input_transform(latent_model)
        self._ensembles = build_ensembles(latent_model)
        self.output_indices = list(range(len(self._ensembles)))
        if isinstance(actions, BoxSpace):
            self.X = self._discretize_box(actions)

    def recommend_indices(self) -> Tensor:
        """Return the index of the robust action, as a tensor of shape `1`."""
        return self._estimate_current_utilities(self.X).argmax().view(1)

    @torch.no_grad()
    def estimate_remaining_mocu(self, num_samples: int) -> Tensor:
        """Estimate the scalar expected regret of the robust action from joint samples."""
        ranking = self._estimate_current_utilities(self.X).argsort(descending=True)
        context_count = 1 if self._contexts is None else len(self._contexts.values)
        X = self.X[thin_ranking(ranking, max(2, MAX_SAMPLED_ACTIONS // context_count))]
        points = self._expand_actions(X).flatten(0, 1)
        samples = draw_joint_samples(self._ensembles, points, num_samples, self._seed)
        samples = [output.unsqueeze(1) for output in samples]
        utilities = self._evaluate_objective(samples, X[None])[:, 0]
        return (utilities.amax(-1) - utilities[:, 0]).mean()

    def estimate_expected_utilities(
        self,
        action_X: Tensor,
        X: Tensor,
        evaluation_mask: Tensor,
        observed_counts: list[int],
        num_fantasies: int,
    ) -> list[Tensor]:
        """Estimate `E[objective(f(a), a) | Y]` for sampled outcomes `Y`.

        Args:
            action_X: `b x A x d` actions.
            X: `b x q x d` experiments.
            evaluation_mask: The `b x q x m` mask of measured outputs.
            observed_counts: The numbers of leading experiments on which to condition.
            num_fantasies: The number `S` of sampled outcomes.

        Returns:
            One `S x b x A` tensor for each of `observed_counts`.
        """
        points = self._expand_actions(action_X)
        b, A, w, _ = points.shape
        q = X.shape[1]
        outer_members, outer_normals, _ = self._draw_outer_samples(num_fantasies, q)
        inner_members, inner_normals, inner_log_weights = self._draw_inner_samples(w)
        if self._input_transform is not None:
            X = self._input_transform.preprocess_transform(X)
        # Both are indexed by count and then by output.
        latent_samples: list[list[Tensor]] = [[] for _ in observed_counts]
        log_likelihoods: list[list[Tensor]] = [[] for _ in observed_counts]
        for j, ensemble in enumerate(self._ensembles):
            members = inner_members[j]
            posteriors = ensemble.predict_members(points.flatten(0, 1))
            covariance = posteriors.compute_covariance(posteriors).unflatten(1, (b, A))
            experiments = FantasyPosteriors(ensemble.predict_members(X))
            predictive = OutcomePredictive(experiments, evaluation_mask[..., j])
            batched_posteriors = FantasyPosteriors(posteriors.split_into_batches(b))
            loadings = predictive.compute_loadings(batched_posteriors)
            outcomes, log_densities = predictive.sample_whitened_outcomes(
                outer_members[j], outer_normals[j]
            )
            for k, count in enumerate(observed_counts):
                action_loadings = loadings[:, :, :count].unflatten(-1, (A, w))
                reduction = torch.einsum("mbqav,mbqaw->mbavw", action_loadings, action_loadings)
                cholesky = compute_scaled_cholesky(covariance - reduction)
                residuals = torch.einsum("jbavw,jw->jbav", cholesky[members], inner_normals[j])
                update = outcomes[..., :count] @ loadings[:, :, :count]
                mean = posteriors.mean.view(-1, b, 1, A * w) + update
                samples = mean[members] + residuals.flatten(2).unsqueeze(2)
                latent_samples[k].append(samples.transpose(1, 2))
                log_likelihoods[k].append(log_densities[..., :count].sum(-1)[members].mT)
        utilities = []
        for output_samples, log_likelihood in zip(latent_samples, log_likelihoods, strict=True):
            # The outcomes update the members' weights, and so those of their inner samples.
            log_weights = torch.stack(log_likelihood).sum(0) + inner_log_weights.view(-1, 1, 1)
            weights = log_weights.softmax(0).unsqueeze(-1)
            utilities.append((weights * self._evaluate_objective(output_samples, action_X)).sum(0))
        return utilities

    def _estimate_current_utilities(self, action_X: Tensor) -> Tensor:
        """Estimate the `A` expected utilities of `A x d` actions, given no further outcome."""
        X = self._placeholder_X
        mask = X.new_zeros(1, 1, len(self.output_indices), dtype=torch.bool)
        utilities = []
        for chunk in action_X.split(ACTION_CHUNK_SIZE):
            (chunk_utilities,) = self.estimate_expected_utilities(chunk[None], X, mask, [0], 1)
            utilities.append(chunk_utilities[0, 0])
        return torch.cat(utilities)

    def _discretize_box(self, space: BoxSpace) -> Tensor:
        """Return `A x d` actions: the maximizers, points near them, and the best raw samples."""
        utilities, ranking = self._estimate_current_utilities(self.X).sort(descending=True)
        utility_range = (utilities[0] - utilities.median()).clamp_min(MIN_DIVISOR)

        @torch.enable_grad()
        def compute_loss_and_gradient(unit_X: Tensor) -> tuple[Tensor, Tensor]:
            X = space.unnormalize(unit_X.requires_grad_())
            loss = (utilities[0] - self._estimate_current_utilities(X)).sum() / utility_range
            return loss, torch.autograd.grad(loss, unit_X)[0]

        starts = space.normalize(self.X[ranking[:NUM_RESTARTS]])
        maximizers = space.minimize_loss(compute_loss_and_gradient, starts, MAXITER)
        centers = maximizers.repeat(LOCAL_ACTIONS_PER_MAXIMIZER, 1)
        n, d = centers.shape
        radii = torch.linspace(MIN_LOCAL_RADIUS, MAX_LOCAL_RADIUS, n).to(centers).unsqueeze(-1)
        local_X = centers + radii * draw_sobol_normal(n, d, self._seed, centers.device)
        unit_X = torch.cat([maximizers, space.project_normalized(local_X)])
        global_X = self.X[thin_ranking(ranking, NUM_GLOBAL_ACTIONS)]
        return torch.cat([space.unnormalize(unit_X), global_X])

    def _expand_actions(self, action_X: Tensor) -> Tensor:
        """Map `... x d` actions to their `... x w x d` model inputs."""
        if self._contexts is not None:
            return self._contexts.expand(action_X)
        points = action_X.unsqueeze(-2)
        return points if self._input_transform is None else self._input_transform(points)

    def _evaluate_objective(self, latent_samples: list[Tensor], action_X: Tensor) -> Tensor:
        """Map each output's `... x b x (A w)` samples at `b x A x d` actions to `... x b x A`."""
        submodel_samples = torch.stack(latent_samples, dim=-1).split(self._output_counts, dim=-1)
        outcomes = [
            samples if transform is None else transform.untransform(samples)[0]
            for samples, transform in zip(submodel_samples, self._outcome_transforms, strict=True)
        ]
        Y = torch.cat(outcomes, -1)
        if self._contexts is None:
            return self._objective(Y.flatten(0, -4), action_X).view(*Y.shape[:-2], -1)
        values = self._objective(Y.flatten(0, -4), self._expand_actions(action_X).flatten(1, 2))
        return values.view(*Y.shape[:-2], action_X.shape[1], -1) @ self._contexts.weights

    def compute_fantasy_weights(self, num_fantasies: int, q: int) -> Tensor:
        """Compute the `S` importance weights of the sampled outcomes of `q` experiments."""
        return self._draw_outer_samples(num_fantasies, q).log_weights.exp()

    def _draw_outer_samples(self, num_samples: int, q: int) -> _BaseSamples:
        """Draw the base samples of the outcomes of `q` experiments, from a wider normal."""
        members, normals = _draw_base_samples(self._ensembles, num_samples, q, self._seed)
        sd = 1 + OUTER_SD_INFLATION / (q * len(members))
        log_weights = normals.square().sum((0, 2)) * (1 - sd**2) / 2
        return _BaseSamples(members, sd * normals, log_weights.log_softmax(0))

    def _draw_inner_samples(self, w: int) -> _BaseSamples:
        """Draw the base samples of an action's `w` points, in antithetic pairs.

        A pair has no error in its mean, which an outcome that favors its member would expose.
        Members are drawn from flattened weights, since an outcome may favor a light one.
        """
        proposals = [
            replace(ensemble, log_weights=(PROPOSAL_EXPONENT * ensemble.log_weights).log_softmax(0))
            for ensemble in self._ensembles
        ]
        members, normals = _draw_base_samples(proposals, NUM_INNER_SAMPLES // 2, w, self._seed + 1)
        log_weights_by_group = {}
        for ensemble, indices in zip(self._ensembles, members, strict=True):
            log_counts = indices.bincount().double().log()[indices]
            log_weights_by_group[ensemble.weight_group] = ensemble.log_weights[indices] - log_counts
        log_weights = torch.stack([*log_weights_by_group.values()]).sum(0)
        return _BaseSamples(
            members.repeat(1, 2), torch.cat([normals, -normals], 1), log_weights.repeat(2)
        )


def _draw_base_samples(
    ensembles: list[Ensemble], num_samples: int, num_points: int, seed: int
) -> tuple[Tensor, Tensor]:
    """Draw `m x S` member indices, and `m x S x num_points` standard normals."""
    m = len(ensembles)
    device = ensembles[0].log_weights.device
    sobol_samples = draw_midpoint_sobol(num_samples, m * (1 + num_points), seed, device)
    member_samples, point_samples = sobol_samples.tensor_split([m], 1)
    normals = torch.special.ndtri(point_samples).unflatten(1, (num_points, m)).permute(2, 0, 1)
    return torch.stack(select_member_indices(ensembles, member_samples)), normals


def _pop_input_transform(model: Model) -> InputTransform:
    """Remove the input transform from every GP of `model`, and return the one that they share."""
    gps = [module for module in model.modules() if isinstance(module, ExactGP)]
    transforms = [gp._modules.pop("input_transform", None) for gp in gps]
    shared = transforms[0]
    if not all(transform is not None and shared.equals(transform) for transform in transforms):
        raise UnsupportedInputError(
            "If one GP of model has a one-to-many input_transform, all must have the same one."
        )
    return shared
