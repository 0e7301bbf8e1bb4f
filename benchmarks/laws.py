"""Coverage of 95% intervals in extrapolation, for formulas with coefficients from their priors."""

import numpy as np
import torch
from common import format_mean_se, parse_arguments, print_table, time_call

from botorch_mocu import fit_bma
from botorch_mocu.priors import Formula

NOISE_FRACTION = 0.03  # Of the mean absolute outcome; typical of a laboratory measurement.
SAMPLE_SIZES = 6, 15  # Barely enough for three coefficients, and a typical series.
# The expression, the coefficient ranges, the training interval, and the last test input.
FORMULAS = {
    "Arrhenius": ("A * exp(-E * (1/x - 1/350))", {"A": (1, 10), "E": (500, 3000)}, 300, 380, 480),
    "Michaelis-Menten": ("V * x / (K + x)", {"V": (1, 10), "K": (0.5, 10)}, 0.2, 3, 20),
    "Avrami": ("1 - exp(-(x/t)^n)", {"t": (5, 20), "n": (1, 4)}, 1, 6, 15),
    "Power": ("c + a * x^p", {"c": (-2, 2), "a": (0.5, 3), "p": (0.2, 1.8)}, 1, 4, 12),
    "Vogel-Fulcher": ("B / (x - T)", {"B": (500, 2000), "T": (100, 200)}, 400, 300, 240),
}


@torch.no_grad()
def run_trial(name, n, seed):
    """Return the coverage, the weight of the formula, and the fit time in seconds."""
    expression, ranges, train_start, train_end, test_end = FORMULAS[name]
    torch.manual_seed(seed)
    coefficients = {key: low + (high - low) * torch.rand(()) for key, (low, high) in ranges.items()}
    X = torch.linspace(train_start, train_end, n)[:, None]
    test_X = torch.linspace(train_end, test_end, 11)[1:, None]
    formula = Formula(expression, ranges)
    Y, test_Y = (formula.as_function()({"x": inputs}, **coefficients) for inputs in (X, test_X))
    Y = Y + NOISE_FRACTION * Y.abs().mean() * torch.randn_like(Y)
    bounds = torch.stack(torch.cat([X, test_X]).aminmax(dim=0))
    model, seconds = time_call(
        fit_bma, X, Y, feature_names=["x"], knowledge=[formula], bounds=bounds
    )
    low, high = model.posterior(test_X).quantile(torch.tensor([0.025, 0.975]))
    weight = model.weights[[recipe == "knowledge" for recipe in model.recipes]].sum()
    return ((low < test_Y) & (test_Y < high)).double().mean().item(), weight.item(), seconds


if __name__ == "__main__":
    options = parse_arguments(__doc__, 60)
    metrics = "Coverage", "Weight", "Seconds"
    rows = []
    for name in FORMULAS:
        results = [
            np.array([run_trial(name, n, seed) for seed in options.seeds]).T for n in SAMPLE_SIZES
        ]
        cells = [format_mean_se(result[i], 2) for i in range(len(metrics)) for result in results]
        rows.append([name, *cells])
    header = [f"{metric}, {n} points" for metric in metrics for n in SAMPLE_SIZES]
    print_table(["Formula", *header], rows)
