"""Train the descriptor search's Q-network on synthetic problems, and write `afe/dqn.npz`.

Every synthetic target depends on three or four columns, so none is a formula of the benchmarks,
which have one or two. A mutation's reward is its improvement on the best log evidence so far. Each
mutation costs one fit, so that is also the gain per fit. Training takes about ten minutes.
"""

import argparse
import math
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from joblib import Parallel, delayed

from botorch_mocu.afe import DEFAULT_OPERATORS, dqn
from botorch_mocu.afe.beam_search import BeamSearch
from botorch_mocu.afe.constant_fitting import FormulaBatch
from botorch_mocu.afe.expressions import (
    Formula,
    collect_operators,
    count_constants,
    evaluate_expression,
    replace_constants,
)
from botorch_mocu.afe.features import FeatureBatch
from botorch_mocu.afe.mutations import BINARY_TEMPLATES, UNARY_TEMPLATES
from botorch_mocu.afe.settings import BeamSettings

# The distribution of synthetic problems. Ranges are half-open.
ROW_COUNT_RANGE = (25, 110)  # The size of a typical lab table.
ACTIVE_COLUMN_RANGE = (3, 5)  # More than in any benchmark formula.
DISTRACTOR_COLUMN_RANGE = (0, 4)  # Columns on which the target does not depend.
LOG10_SPAN_RANGE = (-0.3, 1.5)  # A column's range, relative to its minimum.
LOG10_NOISE_RANGE = (-2.5, -1)  # The relative noise: 0.3% to 10%.
LOG10_TERM_SIZE_RANGE = (-4, 0.3)  # Additive terms are often smaller than the noise.
JITTER_LOG_MEAN_AND_SD = (0.4, 0.6)  # Moves constants away from the templates' initial values.
SIGN_FLIP_PROBABILITY = 0.15  # Lets some constants differ in sign from their initial values.
EXTENSION_PROBABILITY = 0.6  # The probability that the main term gains another column.
PRODUCT_PROBABILITY = 0.65  # The probability that this column enters as a factor.
PROPORTIONAL_NOISE_PROBABILITY = 0.25  # Exercises the weighted fits.
MAX_CONSTANTS = 4  # Keeps the main term within the beam search's limit.
TARGET_SD_RANGE = (1e-9, 1e9)  # Rejects targets that are constant or overflow.
MAX_PEAK_TO_MEAN_RATIO = 40  # Rejects targets that a row near a pole dominates.

# Fitted Q-iteration.
MAX_COMPLEXITY = 8  # The estimators' default.
DISCOUNT = 0.5  # A short horizon, since formulas are only a few mutations deep.
STEPS_PER_EPISODE = 9  # Trades the depth of each episode against the number of problems.
REWARD_SCALE = 5  # In nats; larger gains are compressed logarithmically.
EXPLORATION_SCHEDULE = (100, 2, 1, 1, 0.7, 0.7, 0.5)  # Noise per iteration, in sds of Q-values.
MIN_EXPLORATION_SD = 0.02  # Keeps exploring when the Q-values are nearly equal.
EPISODES_PER_ITERATION = 200  # Trades the size of the replay buffer against time.
SEED_STRIDE = 1000  # Exceeds `EPISODES_PER_ITERATION`, so that no seed repeats.
LEARNING_RATE_RANGE = (3e-3, 1e-4)  # Decays linearly within each iteration.
GRADIENT_STEPS = 4000  # Per iteration; trades the fit against time.
BATCH_SIZE = 512  # Trades gradient noise against the time per step.
WEIGHT_DECAY = 0.05  # Limits overfitting to the synthetic problems.


def jitter_constants(expression, rng):
    """Multiply each constant by a log-normal factor, and occasionally flip its sign."""
    if isinstance(expression, float):
        value = float(expression * rng.lognormal(*JITTER_LOG_MEAN_AND_SD))
        return -value if rng.random() < SIGN_FLIP_PROBABILITY else value
    if isinstance(expression, tuple):
        return (expression[0], *(jitter_constants(argument, rng) for argument in expression[1:]))
    return expression


def apply_random_templates(expression, count, rng):
    """Wrap `expression` in `count` random unary templates."""
    for _ in range(count):
        expression = UNARY_TEMPLATES[rng.integers(len(UNARY_TEMPLATES))](expression)
    return expression


def evaluate_with_jitter(expression, columns, rng):
    """Evaluate an expression with jittered normalized constants on `d x n` columns."""
    expressions = (jitter_constants(expression, rng),)
    # A fit with no iterations only converts the constants to base units.
    batch = FormulaBatch([Formula(expressions)], columns)
    fit = batch.fit_constants(columns[0], torch.ones_like(columns[0]), max_iterations=0)
    return evaluate_expression(
        replace_constants(expressions, fit.constants[0].tolist())[0], columns
    )


def generate_problem(rng):
    """Sample `d x n` columns, and `n` noisy targets that one or two of the columns dominate."""
    n = int(rng.integers(*ROW_COUNT_RANGE))
    active_count = int(rng.integers(*ACTIVE_COLUMN_RANGE))
    minima = 10 ** rng.uniform(-1, 1, (active_count + rng.integers(*DISTRACTOR_COLUMN_RANGE), 1))
    spans = 10 ** rng.uniform(*LOG10_SPAN_RANGE, minima.shape)
    columns = torch.tensor(minima * (1 + spans * rng.random((len(minima), n))))

    main_term = apply_random_templates(0, rng.integers(1, 3), rng)
    used_count = 1
    while used_count < active_count - 1 and rng.random() < EXTENSION_PROBABILITY:
        if rng.random() < PRODUCT_PROBABILITY:
            main_term = ("*", main_term, apply_random_templates(used_count, 1, rng))
        else:
            template = BINARY_TEMPLATES[rng.integers(len(BINARY_TEMPLATES))]
            main_term = apply_random_templates(
                template(main_term, used_count), rng.integers(2), rng
            )
        used_count += 1
    has_excluded_operator = bool({"sin", "cos", "exp"} & collect_operators(main_term))
    if count_constants([main_term]) > MAX_CONSTANTS or has_excluded_operator:
        return generate_problem(rng)

    y = evaluate_with_jitter(main_term, columns, rng)
    relative_noise = 10 ** rng.uniform(*LOG10_NOISE_RANGE)
    for column in range(used_count, active_count):
        term = evaluate_with_jitter(apply_random_templates(column, 1, rng), columns, rng)
        y = y + term / term.std() * y.std() * 10 ** rng.uniform(*LOG10_TERM_SIZE_RANGE)
    min_sd, max_sd = TARGET_SD_RANGE
    if not (
        y.isfinite().all()
        and min_sd < y.std() < max_sd
        and y.abs().max() < MAX_PEAK_TO_MEAN_RATIO * y.abs().mean()
    ):
        return generate_problem(rng)
    is_proportional = rng.random() < PROPORTIONAL_NOISE_PROBABILITY and y.abs().mean() < 2 * y.std()
    noise_reference = y.abs() if is_proportional else y.std()
    return columns, y + relative_noise * noise_reference * torch.tensor(rng.standard_normal(n))


@torch.no_grad()
def run_episode(network, seed, exploration):
    """Run a beam search on one synthetic problem.

    Args:
        network: The Q-network that selects the mutations and values their successors.
        seed: The seed of the problem and of the exploration noise.
        exploration: The noise added to the Q-values, in multiples of their standard deviation.

    Returns:
        The `A x STATE_SIZE` states of the mutations tried (`None` if there were none), their `A`
        Q-learning targets, and the final cost per row.
    """
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    columns, y = generate_problem(np.random.default_rng(seed))
    features = FeatureBatch.from_columns(
        columns, torch.zeros_like(columns[:, :1]), torch.ones(len(columns)).long()
    )
    settings = BeamSettings(
        max_descriptors=2, operators=DEFAULT_OPERATORS, max_complexity=MAX_COMPLEXITY, seed=seed
    )

    def compute_noisy_q_values(states):
        q_values = network(states).flatten()
        noise_sd = exploration * (MIN_EXPLORATION_SD + q_values.std())
        return q_values + noise_sd * torch.randn(len(q_values))

    search = BeamSearch(features, y, settings, compute_noisy_q_values)
    states = []
    targets = []
    for _ in range(STEPS_PER_EPISODE):
        previous_cost = search.beam[0].cost
        previous_weights = search.sqrt_weights
        transitions = search.run_step()
        if search.sqrt_weights is not previous_weights:
            continue  # Costs under different noise models are not comparable.
        for state, fit in transitions:
            target = 0.0
            if fit.cost < previous_cost:
                target = math.log1p((previous_cost - fit.cost) / REWARD_SCALE)
            if fit in search.beam:
                next_states = search.get_mutation_pool(fit).states
                if len(next_states):
                    target += DISCOUNT * max(0, float(network(next_states).max()))
            states.append(state.half())
            targets.append(target)
    return torch.stack(states).numpy() if states else None, targets, search.beam[0].cost / len(y)


def train_network(network, optimizer, states, targets):
    """Regress the network's values of `A x STATE_SIZE` states on `A` targets."""
    for learning_rate in torch.linspace(*LEARNING_RATE_RANGE, GRADIENT_STEPS).tolist():
        optimizer.param_groups[0]["lr"] = learning_rate
        indices = torch.randint(len(states), (BATCH_SIZE,))
        optimizer.zero_grad()
        (network(states[indices].float()).flatten() - targets[indices]).square().mean().backward()
        optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2)
    job_count = parser.parse_args().jobs
    torch.manual_seed(0)
    network = dqn.create_network()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=WEIGHT_DECAY)
    replay_buffer = []
    for iteration, exploration in enumerate(EXPLORATION_SCHEDULE):
        target_network = deepcopy(network)
        episodes = Parallel(job_count)(
            delayed(run_episode)(target_network, SEED_STRIDE * iteration + index, exploration)
            for index in range(EPISODES_PER_ITERATION)
        )
        replay_buffer += [
            (torch.from_numpy(states), torch.tensor(targets))
            for states, targets, _ in episodes
            if targets
        ]
        train_network(network, optimizer, *map(torch.cat, zip(*replay_buffer, strict=True)))
        mean_cost = np.mean([cost for _, _, cost in episodes])
        print(f"Iteration {iteration}: mean cost per row {mean_cost:.3f}", flush=True)
        arrays = {name: weights.half().numpy() for name, weights in network.state_dict().items()}
        np.savez_compressed(Path(dqn.__file__).with_name("dqn.npz"), **arrays)


if __name__ == "__main__":
    main()
