"""The components of the search, against brute-force references and a random policy."""

import itertools

import numpy as np
import pytest
import torch

from botorch_mocu.afe import dqn
from botorch_mocu.afe.beam_search import BeamSearch
from botorch_mocu.afe.expressions import evaluate_expression
from botorch_mocu.afe.features import apply_operator
from botorch_mocu.afe.library import FeatureLibrary
from botorch_mocu.afe.operators import DEFAULT_OPERATORS, OPERATORS
from botorch_mocu.afe.pair_screening import PairScreen
from botorch_mocu.afe.screening import ResidualScreen
from botorch_mocu.afe.settings import BeamSettings
from botorch_mocu.afe.tasks import RegressionTask
from tests.afe.helpers import make_primary_features
from tests.reference import rand


def test_features_stay_within_interval_bounds():
    columns = 1 + 2 * rand(3, 8) - torch.tensor([[0], [0], [1.5]])
    # The difference of the first two columns is positive on the rows, but not on the whole box.
    columns[1] = columns[0] + 0.3 + 0.1 * rand(8)
    operators = [name for name, operator in OPERATORS.items() if not operator.has_constant]
    library = FeatureLibrary(make_primary_features(columns), operators)
    library.add_layer()
    library.add_layer()
    interior_points = torch.lerp(*columns.aminmax(dim=-1, keepdim=True), rand(3, 400))
    expressions = library.features.expressions
    values = torch.stack([evaluate_expression(tree, interior_points) for tree in expressions])
    lower, upper = library.features.bounds.unsqueeze(-1).unbind(1)
    assert ((values >= lower - 1e-9 * lower.abs()) & (values <= upper + 1e-9 * upper.abs())).all()
    assert ("inverse", ("-", 1, 0)) not in expressions


def compute_distinct_signatures(features):
    """Project each non-constant feature of 20 positive values to a scalar, and deduplicate."""
    projection = torch.arange(20.0).double()
    signatures = [values.log() @ projection for values in features if values.std() > 1e-9]
    signatures = torch.stack(signatures).sort().values
    return signatures[signatures.diff(prepend=signatures[:1] - 1) > 1e-9]


def test_library_matches_brute_force_enumeration():
    columns = make_primary_features(1 + rand(4, 20))
    binary_operators = ["+", "*", "/"]
    library = FeatureLibrary(columns, [*binary_operators, "sqrt"])
    layers = [list(columns.values)]
    for complexity in range(1, 4):
        library.add_layer()
        pairs = [
            pair
            for i in range(complexity)
            for pair in itertools.product(layers[i], layers[complexity - 1 - i])
        ]
        layer = [OPERATORS[name].numeric(*pair) for name in binary_operators for pair in pairs]
        layer += [values.sqrt() for values in layers[-1]]
        layers.append([values for values in layer if values.std() > 1e-9])
    expected = compute_distinct_signatures(itertools.chain(*layers))
    torch.testing.assert_close(compute_distinct_signatures(library.features.values), expected)
    assert library.features.size < 1.01 * len(expected)


@pytest.mark.parametrize("name", ["+", "-", "|-|", "*", "/"])
def test_pair_screen_matches_explicit_least_squares(name):
    features = make_primary_features(1 + rand(6, 20))
    y = rand(20)
    context = rand(2, 20)
    sqrt_weights = 0.5 + rand(20)
    screen = ResidualScreen.from_target(y, context, sqrt_weights)
    losses = PairScreen(features, screen, 0.0).compute_losses(name, features, 5)
    for i, j in [(0, 1), (4, 2)]:
        child = apply_operator(name, *(features.select(torch.tensor([k])) for k in (i, j)))
        design = (torch.cat([torch.ones(1, 20), context, child.values]) * sqrt_weights).T.numpy()
        weighted_y = (y * sqrt_weights).numpy()
        context_rss = np.linalg.lstsq(design[:, :-1], weighted_y)[1][0]
        child_rss = np.linalg.lstsq(design, weighted_y)[1][0]
        assert losses[i, j].item() == pytest.approx(child_rss / context_rss, abs=2e-3)
    assert RegressionTask(y).compute_losses(context, y[None]) < 1e-12


def test_dqn_beats_random_policy_at_equal_budget():
    settings = BeamSettings(
        max_descriptors=2, operators=DEFAULT_OPERATORS, max_complexity=8, seed=0
    )
    cost_differences = []
    for _ in range(6):
        X = 1 + 4 * rand(5, 50)
        y = X[0] ** 1.7 / (2 + X[1]) + 0.02 * torch.randn(50)
        columns = make_primary_features(X)
        dqn_search = BeamSearch(columns, y, settings, dqn.load_network())
        random_search = BeamSearch(columns, y, settings, None)
        for _ in range(2):
            dqn_search.run_step()
            random_search.run_step()
        cost_differences.append(random_search.beam[0].cost - dqn_search.beam[0].cost)
    assert np.median(cost_differences) > 5
