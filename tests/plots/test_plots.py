import numpy as np
import torch
from matplotlib.figure import Figure

from botorch_mocu import plots


def create_axes():
    return Figure().subplots()


def test_curves_show_mean_and_standard_error():
    ax = plots.convergence({"a": torch.tensor([[0.0, 2], [2, 6]])}, ax=create_axes())
    assert ax.lines[0].get_ydata().tolist() == [1, 4]
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {0, 2, 6}
    ax = plots.remaining_mocu([3, 2, 1], threshold=1.5, ax=create_axes())
    assert ax.get_ylim()[0] == 0
    assert ax.lines[1].get_ydata()[0] == 1.5


def test_model_weights_are_stacked_and_labeled():
    ax = plots.model_weights([[0.5, 0.5], [0.2, 0.8]], ["a", "b"], ax=create_axes())
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["b", "a"]
    assert set(ax.collections[1].get_paths()[0].vertices[:, 1]) == {0.2, 0.5, 1}


def test_pareto_front_respects_objective_directions():
    Y = [[1, 1], [2, 2], [3, 5], [2, 4], [3, 6]]
    ax = plots.pareto_front(Y, maximize=[True, False], ax=create_axes())
    assert ax.lines[0].get_xydata().tolist() == [[3, 5], [2, 2], [1, 1]]


def test_parity_shows_90_percent_intervals():
    ax = plots.parity([1, 2], [1.5, 2], [1, 2], ax=create_axes())
    np.testing.assert_allclose(ax.collections[0].get_segments()[0][:, 1], [-0.145, 3.145])


def test_acquisition_highlights_best_candidate():
    for X, expected in (([0, 5, 9], [5, 3]), ([[0, 1], [5, 7], [9, 2]], [5, 7])):
        ax = plots.acquisition(X, [1, 3, 2], ax=create_axes())
        assert ax.lines[-1].get_xydata()[0].tolist() == expected
