"""Tensors follow their inputs' device and dtype."""

import ast

import pytest
import torch

from botorch_mocu import (
    MOCU,
    ClassifierMOCU,
    GPClassifier,
    fit_bma,
    qLogMultiObjectiveMOCU,
    qMOCU,
    remaining_mocu,
    robust_action,
)
from botorch_mocu.decision import expected_remaining_mocu, mocu
from botorch_mocu.priors import Formula
from botorch_mocu.problems import DopedAlloy, FilterDesign, KuramotoDesign
from tests.reference import make_toy_data, make_unit_bounds, rand
from tests.test_layout import PACKAGE

FACTORIES = "arange empty eye full linspace ones rand randn tensor triu_indices zeros".split()  # noqa: SIM905
DEVICE_AGNOSTIC_PACKAGES = ("acquisition", "decision", "models", "numerics")


def find_deviceless_lines(source):
    """Find the lines that create a tensor without a device, and do not call `.to` on it."""
    nodes = list(ast.walk(ast.parse(source)))
    transferred = [
        node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr == "to"
    ]
    return [
        node.lineno
        for node in nodes
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in [f"torch.{name}" for name in FACTORIES]
        and node not in transferred
        and "device" not in [keyword.arg for keyword in node.keywords]
    ]


def test_no_tensor_is_left_on_the_default_device():
    assert find_deviceless_lines("torch.eye(2).to(X)\ntorch.eye(2)\ntorch.eye(2, device=d)") == [2]
    paths = [path for name in DEVICE_AGNOSTIC_PACKAGES for path in (PACKAGE / name).rglob("*.py")]
    lines = {path: find_deviceless_lines(path.read_text(encoding="utf-8")) for path in paths}
    assert not {path: numbers for path, numbers in lines.items() if numbers}


def compute_results(X, Y, pool, box, costs, likelihoods, couplings):
    model = fit_bma(X, Y[:, :1])
    two_output_model = fit_bma(X, Y)
    formula = Formula(lambda x, a, b: a * (b * x[0]).sin(), {"a": (0.5, 2), "b": (3, 9)})
    classifier = GPClassifier(X, Y[:, :1] > Y[:, 0].median(), box)
    return {
        "formula": fit_bma(X, Y[:, :1], knowledge=[formula]).posterior(pool).mean,
        "labels": ClassifierMOCU(classifier, pool)(pool[:4, None]),
        "filter": FilterDesign.two_compartments(1.0, X.device).belief(27).expected_remaining_mocu(),
        "loop": DopedAlloy(X.new_tensor([[20, 1, 500]]), 4).loop(duration=20.0).dissipation,
        "mean": two_output_model.posterior(pool).mean,
        "table": MOCU(model, pool)(pool[:, None]),
        "box": MOCU(model, bounds=box)(pool[:4, None]),
        "batch": qMOCU(model, pool)(pool.view(-1, 2, 2)),
        "constrained": MOCU(two_output_model, pool, constraints=[lambda Y: Y[..., 1] - 0.5])(
            pool[:4, None]
        ),
        "objectives": qLogMultiObjectiveMOCU(two_output_model, pool)(pool[:4, None]).exp(),
        "remaining": remaining_mocu(model, pool),
        "action": robust_action(model, pool),
        "costs": mocu(costs),
        "experiments": expected_remaining_mocu(costs, likelihoods),
        "control": KuramotoDesign(X[:3, 0], 0 * couplings[0], couplings[0]).control_cost(couplings),
    }


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_float32_matches_float64(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    X, Y = make_toy_data(12)
    couplings = 0.01 * rand(4, 3, 3).triu(1)
    data = X, torch.cat([Y, X[:, :1]], -1), rand(20, 2), make_unit_bounds(2), rand(30, 4)
    data = [part.float() for part in (*data, rand(3, 30, 2).softmax(-1), couplings + couplings.mT)]
    actual = compute_results(*(part.to(device) for part in data))
    expected = compute_results(*(part.double() for part in data))
    for name, value in expected.items():
        dtype = (
            torch.float64
            if name in ("costs", "experiments", "control", "filter", "loop")
            else torch.float32
        )
        torch.testing.assert_close(actual[name], value.to(device, dtype), rtol=1e-3, atol=1e-6)
