"""The remaining MOCU in random gene networks, after greedy and after planned experiments."""

import numpy as np
from common import format_mean_se, parse_arguments, print_table, time_call

from botorch_mocu.decision import choose_experiment, planned_mocu
from botorch_mocu.problems import GeneNetworkDesign

MIN_PROBABILITY = 1e-12  # A smaller outcome probability is a rounding error of zero.
NUM_BOOTSTRAP_SAMPLES = 1000  # Enough for the two digits of the reported standard error.


def compute_greedy_mocu(belief, steps):
    """Compute the expected MOCU after `steps` greedy experiments, by enumerating the outcomes."""
    if steps == 0:
        return belief.mocu().item()
    index = choose_experiment(belief)
    likelihood = belief.problem.likelihood(belief.models, belief.experiments[index])
    positive_probability = (belief.weights @ likelihood.probs).item()
    return sum(
        probability * compute_greedy_mocu(belief.update(index, outcome), steps - 1)
        for outcome, probability in enumerate([1 - positive_probability, positive_probability])
        if probability > MIN_PROBABILITY
    )


if __name__ == "__main__":
    options = parse_arguments(__doc__, 200)
    priors = [GeneNetworkDesign.random(5, 5, seed).belief() for seed in options.seeds]
    print(f"From {format_mean_se([prior.mocu() for prior in priors])}")
    rows = []
    for steps in (2, 3):
        greedy = np.array([compute_greedy_mocu(prior, steps) for prior in priors])
        plans, seconds = zip(
            *(time_call(planned_mocu, prior, steps) for prior in priors), strict=True
        )
        planned = np.array([values.min() for values in plans])
        generator = np.random.default_rng(0)
        indices = generator.integers(len(priors), size=(NUM_BOOTSTRAP_SAMPLES, len(priors)))
        standard_error = (planned[indices].sum(1) / greedy[indices].sum(1)).std()
        ratio = f"{planned.sum() / greedy.sum():.2f} ± {standard_error:.2f}"
        rows.append(
            [
                steps,
                format_mean_se(greedy),
                format_mean_se(planned),
                ratio,
                f"{np.mean(seconds):.2g}",
            ]
        )
    print_table(["Experiments", "Greedy", "Planned", "Ratio", "Seconds a plan"], rows)
