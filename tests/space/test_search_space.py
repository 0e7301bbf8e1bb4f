"""The `SearchSpace` contract, on the region `x + y >= minimum` of the square `[0, high]^2`."""

import numpy as np
import pytest
import torch

from botorch_mocu.exceptions import InputError
from botorch_mocu.space import BoxSpace, InputConstraints
from botorch_mocu.space.parameter_constraints import ParameterConstraints
from botorch_mocu.space.parameter_space import ParameterSpace
from botorch_mocu.space.parameters import RangeParameter
from botorch_mocu.space.search import run_evolutionary_search


def build_box_space(high, minimum, is_integer):
    bounds = torch.tensor([[0, 0], [high, high]], dtype=torch.float64)
    inequality = (torch.tensor([0, 1]), torch.ones(2), minimum)
    constraints = InputConstraints([inequality], (), (), bounds)
    return BoxSpace(bounds, constraints, {0: None, 1: None} if is_integer else None)


def build_parameter_space(high, minimum, is_integer):
    parameter = RangeParameter(0, high, step=1 if is_integer else None)
    constraints = ParameterConstraints(
        np.ones((1, 2)), np.array([minimum], float), np.array([np.inf]), np.array([False])
    )
    return ParameterSpace({"x": parameter, "y": parameter}, constraints)


@pytest.fixture(params=[build_box_space, build_parameter_space])
def build_space(request):
    return request.param


def test_small_space_is_enumerated(build_space):
    space = build_space(high=3, minimum=4, is_integer=True)
    expected = [[x, y] for x in range(4) for y in range(4) if x + y >= 4]
    assert space.is_enumerable
    assert sorted(space.enumerate_points().tolist()) == expected
    assert sorted(space.generate_candidates(2, seed=0).tolist()) == expected


@pytest.mark.parametrize("is_integer", [False, True])
def test_large_space_is_sampled_reproducibly(build_space, is_integer):
    space = build_space(high=500, minimum=600, is_integer=is_integer)
    assert space.enumerate_points() is None
    X = space.generate_candidates(128, seed=1)
    assert 64 < len(X) <= 128
    assert X.tolist() == space.sample_points(128, seed=1).tolist()
    assert X.tolist() != space.sample_points(128, seed=2).tolist()
    assert ((X >= 0) & (X <= 500)).all()
    assert (X.sum(1) >= 600 - 1e-6).all()
    assert space.is_feasible(X).all()
    assert not space.is_feasible(X / 2).any()


@pytest.mark.parametrize(
    "build_space,side_length", [(build_box_space, 64), (build_parameter_space, 100)]
)
def test_enumeration_limit(build_space, side_length):
    assert len(build_space(side_length - 1, 0, True).enumerate_points()) == side_length**2
    assert not build_space(side_length, 0, True).is_enumerable


@pytest.mark.parametrize("is_integer", [False, True])
def test_infeasible_space_raises(build_space, is_integer):
    with pytest.raises(InputError, match="No .* meets the .*constraints"):
        build_space(high=3, minimum=7, is_integer=is_integer).generate_candidates(8, seed=0)


def test_evolutionary_search_finds_gain_and_utility_maxima():
    space = build_parameter_space(high=1, minimum=1, is_integer=False)
    gain_maximizer = np.array([0.8, 0.6])
    utility_maximizer = np.array([0.3, 0.9])

    def score_points(X):
        gains = -np.abs(X - gain_maximizer).sum(1)
        utilities = -np.abs(X - utility_maximizer).sum(1, keepdims=True)
        return torch.from_numpy(gains), torch.from_numpy(utilities)

    initial_X = space.sample_points(32, seed=0)
    X = run_evolutionary_search(
        space, initial_X, score_points, seed=0, min_generations=8, num_survivors=16
    )
    assert space.is_feasible(X).all()
    for maximizer in (gain_maximizer, utility_maximizer):
        assert np.abs(X - maximizer).sum(1).min() < 0.01
