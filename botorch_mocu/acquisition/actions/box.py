"""A box of actions, discretized into a fixed set and extra actions for each experiment."""

from collections.abc import Callable

import torch
from torch import Tensor

from botorch_mocu.acquisition.actions.action_set import ActionSet
from botorch_mocu.acquisition.actions.utility import MIN_DIVISOR, Utility, WeightedSumUtility
from botorch_mocu.models.ensemble.member_posteriors import MemberPosteriors
from botorch_mocu.numerics.sampling import draw_sobol, draw_sobol_normal
from botorch_mocu.space import BoxSpace

# Lengths are fractions of the sides of the box. Each count trades accuracy against time.

# The samples from which the optimizer's starts are chosen, as `raw_samples` in `optimize_acqf`.
NUM_RAW_SAMPLES = 1024
# One objective has one criterion, so it gets several starts and is optimized to convergence.
SUM_NUM_RESTARTS = 8
SUM_MAXITER = 100
# A trade-off has many criteria, so each gets one start and a short run.
TRADE_OFF_MAXITER = 20
# The maximizers of single members only have to mark their basins.
MEMBER_MAXITER = 10
# Only the members with the highest weights are likely to be confirmed by an outcome.
MAX_OPTIMIZED_MEMBERS = 16

# The raw samples that are kept as fixed actions, for global coverage.
NUM_GLOBAL_ACTIONS = 64
# The fixed actions near the maximizers, where an outcome usually shifts the best action.
NUM_LOCAL_ACTIONS = 192
# The largest standard deviation of their offsets.
MAX_LOCAL_RADIUS = 0.4
# An exponent above 1 concentrates the radii near 0.
LOCAL_RADIUS_EXPONENT = 1.5
# The same two counts for the dense set, which is built once and not per experiment.
NUM_DENSE_GLOBAL_ACTIONS = 4096
NUM_DENSE_LOCAL_ACTIONS = 2048
# Dense samples extend this far beyond each face and are projected, since variance peaks there.
DENSE_OVERSHOOT = 0.1

# The finite-difference step: small beside a lengthscale, large beside rounding error.
STENCIL_STEP = 0.01
# Curvature below this many objective sds is rounding error, or that of an irrelevant input.
MIN_RELATIVE_CURVATURE = 1e-3
# The standardized outcomes for which a Newton step is taken from the maximizer: both signs.
MAXIMIZER_Z_SCORES = (-2.4, -1.5, -0.9, -0.4, 0.4, 0.9, 1.5, 2.4)
# Only a good outcome attracts the maximizer to the experiment, so steps from there use these.
EXPERIMENT_Z_SCORES = (0.5, 1.0, 1.7, 2.6)

# For a trade-off: the symmetric pairs of neighbours of each experiment, and their offsets' sd.
NUM_NEIGHBOUR_PAIRS = 4
NEIGHBOUR_RADIUS = 0.1
# The points on lines from the front to each experiment.
NUM_INTERPOLATED_ACTIONS = 32
# Their positions on those lines. A bad outcome repels the front, so one is negative.
INTERPOLATION_WEIGHTS = (0.3, 0.6, -0.2, 0.85)


def generate_raw_samples(space: BoxSpace, train_X: Tensor | None, seed: int) -> Tensor:
    """Generate `NUM_RAW_SAMPLES x d` points of `space`, then the projections of any `train_X`."""
    X = space.generate_candidates(NUM_RAW_SAMPLES, seed)
    return X if train_X is None else torch.cat([X, space.project(train_X)])


class BoxActions:
    """A discretization of the actions in a `BoxSpace`.

    An experiment's gain comes mainly from small shifts of the best action, which no fixed set
    resolves. Each experiment therefore adds extra actions, which are smooth functions of it. The
    gain over these actions is a lower bound on the gain over the box.

    Attributes:
        space: The feasible region.
        maximizers: The `P x d` distinct maximizers of the scalarizations, the best first.
        fixed_actions: The maximizers, points near them, and points that cover the box.
    """

    def __init__(
        self, space: BoxSpace, utility: Utility, raw_samples: ActionSet, seed: int
    ) -> None:
        """Maximize the utility, starting from the result of `generate_raw_samples`."""
        self.space = space
        self._utility = utility
        self._raw_samples = raw_samples
        self._seed = seed
        self._is_weighted_sum = isinstance(utility, WeightedSumUtility)

        d = len(space.span)
        self._axes = torch.eye(d).to(space.span)[space.is_continuous]
        self._stencil = STENCIL_STEP * torch.cat([0 * space.span[None], self._axes, -self._axes])
        normals = draw_sobol_normal(NUM_NEIGHBOUR_PAIRS, d, seed, space.span.device)
        offsets = NEIGHBOUR_RADIUS * normals
        self._neighbour_offsets = torch.cat([0 * offsets[:1], offsets, -offsets])
        sds = raw_samples.sds[:NUM_GLOBAL_ACTIONS, : len(utility.weights)].mean(0)
        min_curvature = MIN_RELATIVE_CURVATURE * sds @ utility.weights.abs()
        self._min_curvature = min_curvature.clamp_min(MIN_DIVISOR)

        self._normalized_maximizers = self._find_maximizers()
        self.maximizers = space.unnormalize(self._normalized_maximizers)
        global_X = raw_samples.X[:NUM_GLOBAL_ACTIONS]
        train_X = raw_samples.X[NUM_RAW_SAMPLES:]
        local_X = space.unnormalize(self._sample_near_maximizers(NUM_LOCAL_ACTIONS))
        X = torch.cat([self.maximizers, global_X, train_X, local_X])
        self.fixed_actions = raw_samples.with_designs(X.unique(dim=0))

    def build_dense_actions(self) -> ActionSet:
        """Build a large action set that approximates the box without extra actions."""
        d = len(self.space.span)
        samples = draw_sobol(NUM_DENSE_GLOBAL_ACTIONS, d, self._seed, self.maximizers.device)
        samples = (1 + 2 * DENSE_OVERSHOOT) * samples - DENSE_OVERSHOOT
        global_X = self.space.project_normalized(samples)
        unit_X = torch.cat([global_X, self._sample_near_maximizers(NUM_DENSE_LOCAL_ACTIONS)])
        X = torch.cat([self.fixed_actions.X, self.space.unnormalize(unit_X)])
        return self._raw_samples.with_designs(X.unique(dim=0))

    def generate_front_actions(self, X: Tensor, posteriors: list[MemberPosteriors]) -> Tensor:
        """Generate the extra actions of a trade-off.

        Args:
            X: `b x q x d` experiments.
            posteriors: Unused.

        Returns:
            `b x q x K x d` actions: each experiment's neighbours, and points on the lines from the
            Pareto front to it.
        """
        unit_X = self.space.normalize(X).unsqueeze(2)
        indices = torch.arange(NUM_INTERPOLATED_ACTIONS, device=X.device)
        maximizers = self._normalized_maximizers
        anchors = maximizers[indices * len(maximizers) // NUM_INTERPOLATED_ACTIONS]
        weights = X.new_tensor(INTERPOLATION_WEIGHTS)[indices % len(INTERPOLATION_WEIGHTS), None]
        interpolated = torch.lerp(anchors, unit_X, weights)
        actions = torch.cat([unit_X + self._neighbour_offsets, interpolated], 2)
        return self.space.unnormalize(self.space.project_normalized(actions))

    def generate_newton_actions(self, X: Tensor, posteriors: list[MemberPosteriors]) -> Tensor:
        """Generate the extra actions of a weighted sum.

        After a standardized outcome `z`, the posterior mean is `mean(a) + z * loading(a)`. For a
        grid of `z`, one Newton step on that function, with a diagonal finite-difference Hessian,
        is taken from the current maximizer and from the experiment.

        Args:
            X: `b x q x d` experiments.
            posteriors: The members' posteriors at `X`, for each output.

        Returns:
            `b x q x K x d` actions: the experiment, the steps, and midpoints between steps.
        """
        b, q, _ = X.shape
        space = self.space
        maximizer = self._normalized_maximizers[0]
        unit_X = space.project_normalized(space.normalize(X))

        # The stencils stay inside the box, where the model's input transforms are defined.
        inner_X = STENCIL_STEP + (1 - 2 * STENCIL_STEP) * unit_X
        inner_X = inner_X.where(space.is_continuous, unit_X)
        inner_maximizer = maximizer.clamp(STENCIL_STEP, 1 - STENCIL_STEP)
        inner_maximizer = inner_maximizer.where(space.is_continuous, maximizer)
        centers = torch.cat([inner_maximizer.expand(b, 1, -1), inner_X], dim=1)
        stencils = space.unnormalize(centers.unsqueeze(2) + self._stencil).flatten(1, 2)

        # The derivatives are `b x (1 + q) x (1 + q) x num_axes`. Dimension 1 holds the mean and
        # then the loadings; dimension 2 holds the maximizer and then the experiments.
        values = self._compute_mean_and_loadings(stencils, posteriors).unflatten(-1, (q + 1, -1))
        num_axes = len(self._axes)
        center, forward, backward = values.split([1, num_axes, num_axes], dim=-1)
        gradient = (forward - backward) / (2 * STENCIL_STEP)
        second_difference = (forward + backward - 2 * center) / STENCIL_STEP**2
        curvature = torch.hypot(second_difference, self._min_curvature)

        def get_diagonal(derivative: Tensor) -> Tensor:
            """Get the `b x q x 1 x num_axes` derivative of each loading at its experiment."""
            return derivative[:, 1:, 1:].diagonal(dim1=1, dim2=2).mT.unsqueeze(2)

        def take_newton_step(
            start: Tensor, mean_gradient: Tensor, loading_gradient: Tensor, z: Tensor
        ) -> Tensor:
            hessian = curvature[:, :1, :1] + z.abs() * get_diagonal(curvature)
            step = (mean_gradient + z * loading_gradient) / hessian @ self._axes
            return space.project_normalized(start + step)

        z = X.new_tensor(MAXIMIZER_Z_SCORES + EXPERIMENT_Z_SCORES).unsqueeze(-1)
        split = len(MAXIMIZER_Z_SCORES)
        # At an active constraint the mean's gradient is nonzero, and would make all steps cross it.
        is_constrained = space.has_constraints or bool(self._raw_samples.constraint_bounds)
        maximizer_gradient = gradient[:, :1, :1] * (0 if is_constrained else 1)
        from_maximizer = take_newton_step(maximizer, maximizer_gradient, gradient[:, 1:, :1], z)
        from_experiment = take_newton_step(
            inner_X.unsqueeze(2), gradient[:, 0, 1:, None], get_diagonal(gradient), z[split:]
        )
        midpoints = (from_maximizer[:, :, split:] + from_experiment) / 2
        actions = [unit_X.unsqueeze(2), from_maximizer[:, :, :split], from_experiment, midpoints]
        return space.unnormalize(torch.cat(actions, dim=2))

    def _compute_mean_and_loadings(self, X: Tensor, experiments: list[MemberPosteriors]) -> Tensor:
        """Compute the weighted sum's mean, and its change per standard deviation of each outcome.

        Args:
            X: `b x n x d` points.
            experiments: The members' posteriors at `b x q` experiments, for each output.

        Returns:
            A `b x (1 + q) x n` tensor: the mean, then the `q` loadings.
        """
        terms = []
        outputs = zip(self._utility.weights, self._raw_samples.ensembles, experiments, strict=False)
        for weight, ensemble, experiment in outputs:
            posteriors = ensemble.predict_members(X)
            covariance = experiment.compute_covariance(posteriors)
            outcome_sd = (experiment.variance + experiment.noise).sqrt().unsqueeze(-1)
            loadings = ensemble.average_members(covariance / outcome_sd)
            mean = ensemble.average_members(posteriors.mean)[:, None]
            terms.append(torch.cat([weight * mean, weight.abs() * loadings], 1))
        return sum(terms[1:], terms[0])

    def _find_maximizers(self) -> Tensor:
        """Find the `P x d` distinct normalized maximizers, sorted by the first scalarization."""
        scalarize = self._utility.compute_scalarizations
        if self._is_weighted_sum:
            unit_X = self._maximize_criteria(scalarize, SUM_NUM_RESTARTS, SUM_MAXITER)
            objective_ensembles = self._raw_samples.ensembles[: len(self._utility.weights)]
            if any(len(ensemble) > 1 for ensemble in objective_ensembles):
                # An outcome may confirm one member, whose maximizer then becomes the best action.
                member_X = self._maximize_criteria(self._compute_member_means, 1, MEMBER_MAXITER)
                unit_X = torch.cat([unit_X, member_X])
        else:
            unit_X = self._maximize_criteria(scalarize, 1, TRADE_OFF_MAXITER)
        values = scalarize(self._raw_samples.with_designs(self.space.unnormalize(unit_X)))[:, 0]
        unit_X = unit_X[values.argsort(descending=True, stable=True)]
        is_duplicate = (torch.cdist(unit_X, unit_X, p=torch.inf) < STENCIL_STEP).tril(-1).any(-1)
        return unit_X[~is_duplicate]

    def _compute_member_means(self, actions: ActionSet) -> Tensor:
        """Compute the `A x L` signed means of each objective's highest-weighted members."""
        means = []
        outputs = zip(self._utility.weights, actions.ensembles, actions.posteriors, strict=False)
        for weight, ensemble, posteriors in outputs:
            indices = ensemble.log_weights.topk(min(len(ensemble), MAX_OPTIMIZED_MEMBERS)).indices
            means.append(weight * posteriors.mean[indices, 0])
        return torch.cat(means).T

    def _maximize_criteria(
        self, compute_criteria: Callable[[ActionSet], Tensor], num_restarts: int, maxiter: int
    ) -> Tensor:
        """Maximize `L` criteria in one optimizer run, each from its best raw samples.

        Args:
            compute_criteria: Maps `A` actions to `A x L` values.
            num_restarts: The number of starts for each criterion.
            maxiter: The iteration limit.

        Returns:
            `(num_restarts L) x d` normalized points.
        """
        raw_values = compute_criteria(self._raw_samples)
        start_values, start_indices = raw_values.topk(num_restarts, dim=0)
        best = start_values[0]
        median = raw_values.median(0).values
        value_range = (best - median).where(best > median, 1.0)

        def compute_losses(unit_X: Tensor) -> Tensor:
            """Compute each point's normalized shortfall in the criterion that it maximizes."""
            actions = self._raw_samples.with_designs(self.space.unnormalize(unit_X))
            values = compute_criteria(actions).reshape(num_restarts, len(best), -1)
            return ((best - values.diagonal(dim1=1, dim2=2)) / value_range).flatten()

        @torch.enable_grad()
        def compute_loss_and_gradient(unit_X: Tensor) -> tuple[Tensor, Tensor]:
            loss = compute_losses(unit_X.requires_grad_()).sum()
            return loss, torch.autograd.grad(loss, unit_X)[0]

        starts = self.space.normalize(self._raw_samples.X)[start_indices.flatten()]
        ends = self.space.minimize_loss(compute_loss_and_gradient, starts, maxiter)
        # One line search serves all starts, so a few may end worse than they began.
        has_improved = compute_losses(ends) <= compute_losses(starts)
        return ends.where(has_improved.unsqueeze(-1), starts)

    def _sample_near_maximizers(self, n: int) -> Tensor:
        """Sample `n x d` normalized points at varied distances from the maximizers."""
        maximizers = self._normalized_maximizers
        normals = draw_sobol_normal(n, maximizers.shape[1] + 1, self._seed + 1, maximizers.device)
        radii = MAX_LOCAL_RADIUS * torch.special.ndtr(normals[:, :1]) ** LOCAL_RADIUS_EXPONENT
        indices = torch.arange(n, device=normals.device)
        if self._is_weighted_sum:  # Every second point is near the best maximizer.
            indices = (indices // 2) * (indices % 2)
        centers = maximizers[indices % len(maximizers)]
        return self.space.project_normalized(centers + radii * normals[:, 1:])
