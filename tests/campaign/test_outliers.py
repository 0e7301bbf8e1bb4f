"""A measurement is evidence about the design that it was made at, however surprising it is."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

from botorch_mocu import Campaign
from botorch_mocu.cli import app
from botorch_mocu.exceptions import InputError
from botorch_mocu.priors import Increasing
from botorch_mocu.report.answers import compose_answers
from botorch_mocu.report.status import compute_status, find_best_measured

GRID = pd.DataFrame(itertools.product(range(20, 120, 10), range(1, 9)), columns=["T", "time"])
TREND = 5 + 0.05 * GRID["T"] + 0.4 * GRID["time"]
SPIKE = 25
CORNER = 79
MODEL_OPTIONS = {
    "default": {},
    "noisy": {"replicate": True},
    "declared noise": {"noise": 0.15},
    "knowledge": {"knowledge": [Increasing("T")]},
    "feature sets": {"feature_sets": [["T"], ["T", "time"]]},
}


def create_table(values=TREND, noise=0.15, seed=0, name="y"):
    """Measure 30 random rows of the grid, and always `SPIKE` and `CORNER`."""
    generator = np.random.default_rng(seed)
    is_measured = GRID.index.isin([*generator.choice(80, 30, replace=False), SPIKE, CORNER])
    results = (values + generator.normal(0, noise, 80)).round(2)
    return GRID.assign(**{name: results.where(is_measured)})


def append_replicates(table, rows, values, name="y"):
    return pd.concat([table, GRID.loc[rows].assign(**{name: values})], ignore_index=True)


@pytest.mark.parametrize("model", MODEL_OPTIONS)
def test_outlier_is_followed_and_replicated_without_distorting_neighbors(model):
    table = create_table()
    table.loc[SPIKE, "y"] = 100
    campaign = Campaign(table, "y", **MODEL_OPTIONS[model])
    means = campaign.predict()["y_mean"]
    assert means[SPIKE] > 85
    assert (means - TREND).drop(SPIKE).abs().max() < 0.5
    assert campaign.suspects.index.tolist() == campaign.recommend().index.tolist() == [SPIKE]
    replicate = campaign.ask(2)[:1]
    assert replicate.index[0] == SPIKE and replicate["y"].isna().all()
    assert replicate[["T", "time"]].values.tolist() == GRID.loc[[SPIKE]].values.tolist()

    for result, best_row, suspect_rows in ((97.0, SPIKE, []), (TREND[SPIKE], CORNER, [SPIKE])):
        campaign = Campaign(table, "y", **MODEL_OPTIONS[model])
        campaign.tell(replicate.assign(y=result))
        means = campaign.predict()["y_mean"][:80]
        assert means[SPIKE] == pytest.approx(98.5 if result == 97 else result, abs=0.5)
        assert (means - TREND).drop(SPIKE).abs().max() < 0.5
        assert campaign.recommend().index[0] == best_row
        assert campaign.suspects.index.tolist() == suspect_rows
        assert campaign.study.list_replicates() == []
        assert (find_best_measured(campaign).index[0] in (SPIKE, 80)) == (best_row == SPIKE)


def test_status_shows_the_recommendation_without_the_suspect():
    table = create_table()
    table.loc[SPIKE, "y"] = 100
    campaign = Campaign(table, "y")
    status = compute_status(campaign)
    (alternative,) = status.recommended_without_suspects
    assert (alternative["T"], alternative["time"]) == (110, 8)
    assert (
        "Without it, it would be T = 110, time = 8."
        in compose_answers(campaign, status)["How sure?"]
    )
    assert status.recommended[0]["chance_best"] == pytest.approx(0.9, abs=0.02)


def test_score_of_a_replicate_is_the_gain_from_detecting_a_typo():
    table = create_table()
    table.loc[SPIKE, "y"] = 100
    # With probability 0.1 the replicate shows a typo, and the runner-up is recommended.
    expected = 0.1 * (TREND[CORNER] - TREND[SPIKE])
    assert Campaign(table, "y").ask()["score"].item() == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("model", ["default", "knowledge"])
def test_gpytorch_model_gives_the_predictions(model):
    table = create_table()
    table.loc[[SPIKE, CORNER], "y"] = 100, -40
    campaign = Campaign(append_replicates(table, [CORNER], -41), "y", **MODEL_OPTIONS[model])
    X = torch.tensor(((GRID - GRID.min()) / (GRID.max() - GRID.min())).to_numpy())
    posterior = campaign.model.posterior(X)
    expected = campaign.predict()[:80]
    np.testing.assert_allclose(posterior.mean[:, 0].detach(), expected["y_mean"], 1e-6)
    np.testing.assert_allclose(posterior.variance[:, 0].sqrt().detach(), expected["y_sd"], 1e-4)


@pytest.mark.parametrize("seed", range(24))
def test_confirmed_design_is_predicted_near_its_results_and_ranked_by_them(seed):
    generator = np.random.default_rng(seed)
    scenarios = {
        "spikes": (TREND, [100, 60, -30]),
        "zeros": (0 * TREND, [62, 45, 8]),
        "plateau": ((9 * TREND).clip(upper=100), [0, 40, 103]),
        "beyond 100": (7 * TREND + 10, [160, 0, 125]),
    }
    values, outliers = list(scenarios.values())[seed % 4]
    name = ["y", "yield (%)"][seed // 4 % 2]
    table = create_table(values, 0.3 * (seed % 3), seed, name)
    measured = table.index[table[name].notna()]
    rows = generator.choice(measured, generator.integers(1, 4), replace=False)
    table.loc[rows, name] = generator.permutation(outliers)[: len(rows)]
    confirmed = [*rows, generator.choice(measured.difference(rows))]
    replicates = table.loc[confirmed, name].to_numpy() + generator.normal(0, 0.3, len(confirmed))
    campaign = Campaign(append_replicates(table, confirmed, replicates, name), name)
    means = campaign.predict()[f"{name}_mean"][measured]
    results = table[name][measured]
    span = np.ptp(results)
    for row in confirmed:
        assert abs(means[row] - results[row]) < 0.05 * span + 0.5
        assert (means[results < results[row] - 0.1 * span - 1] < means[row]).all()


@pytest.mark.parametrize("is_confirmed", [False, True])
def test_design_that_was_measured_at_zero_is_not_recommended(is_confirmed):
    table = create_table(65 + 2 * TREND, 0.5)
    table.loc[[78, CORNER], "y"] = 0
    campaign = Campaign(append_replicates(table, [78, CORNER] if is_confirmed else [], 0), "y")
    assert campaign.recommend().index[0] in (70, 71, 77)  # the next best, within the noise
    assert campaign.predict()["y_mean"][[78, CORNER]].max() < (1 if is_confirmed else 10)
    is_replicated = campaign.ask()[["T", "time"]].values.tolist() == [[110, 8]]
    assert is_replicated != is_confirmed


def test_design_that_was_measured_beyond_a_limit_is_not_recommended():
    table = create_table()
    table["impurity"] = create_table(0 * TREND + 0.2, 0.02)["y"]
    table.loc[CORNER, "impurity"] = 6.0
    campaign = Campaign(table, "y", constraints=[{"column": "impurity", "at_most": 0.5}])
    assert campaign.recommend().index[0] in (71, 78)
    first = campaign.ask().iloc[0]
    assert (first["T"], first["time"]) == (110, 8)
    assert first["chance_feasible"] == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("noise", [0, 1])
def test_hit_in_a_screen_of_zeros_is_followed_and_its_neighbors_are_tried(noise):
    table = create_table(0 * TREND, noise, name="yield (%)").abs()
    table.loc[SPIKE, "yield (%)"] = 62
    campaign = Campaign(table, "yield")
    assert campaign.suspects.index.tolist() == campaign.recommend().index.tolist() == [SPIKE]
    campaign.tell(campaign.ask().assign(**{"yield (%)": 60}))
    assert campaign.predict().iloc[SPIKE, 0] == pytest.approx(61, abs=1.5)
    offsets = (campaign.ask(2)[["T", "time"]] - GRID.loc[SPIKE]).abs()
    assert (offsets <= [10, 1]).all(axis=None)


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([f"S{i}" for i in range(80)]),
        pd.date_range("2026-01-01", periods=80),
        pd.MultiIndex.from_product([range(10), list("ABCDEFGH")], names=["plate", "well"]),
    ],
    ids=["text", "dates", "two levels"],
)
def test_replicate_gets_a_row_with_a_new_label(index):
    table = create_table().assign(sample=[f"sample {i}" for i in range(80)], notes=None)
    table.loc[SPIKE, ["y", "notes"]] = 100, "cloudy"
    campaign = Campaign(table.set_axis(index), "y", id="sample")
    batch = campaign.ask(2)
    assert batch.index[0] == index[SPIKE] and batch["notes"].isna().all()
    campaign.tell(batch.assign(y=[99.0, 9.0]))
    assert len(campaign.table) == 81 and campaign.suspects.empty
    assert campaign.table["y"].iloc[[SPIKE, 80]].tolist() == [100, 99]


def test_equal_value_confirms_only_as_the_answer_to_a_suggestion():
    table = create_table()
    table.loc[SPIKE, "y"] = 100
    campaign = Campaign(table, "y")
    campaign.tell(table["y"][[SPIKE]])  # the same result, given twice
    labels = campaign.ask().index
    campaign.tell(table)  # the whole table again
    assert len(campaign.table) == 80 and campaign.suspects.index.tolist() == [SPIKE]
    assert campaign.ask().index.equals(labels)
    campaign.tell(table["y"][labels])
    assert campaign.table.loc[80].tolist() == [50, 2, 100] and campaign.suspects.empty
    with pytest.raises(InputError, match="would overwrite a measurement"):
        campaign.tell(pd.Series({SPIKE: 90.0}))


def test_output_file_gets_a_row_for_the_replicate_once(tmp_path):
    table = create_table().dropna()
    table.loc[SPIKE, "y"] = 100
    source = tmp_path / "lab.csv"
    table.to_csv(source, index=False)
    arguments = ["suggest", str(source), "--maximize", "y", "--format", "json"]
    output = tmp_path / "next.csv"
    result = CliRunner().invoke(app, [*arguments, "-o", str(output)])
    assert "measure it again" in json.loads(result.stdout)["suspect_results"][0]
    assert output.read_text() == source.read_text() + "50,2,pending\n"
    assert Campaign(output, "y").study.count_available() == 0


def test_typo_among_averaged_replicates_is_flagged():
    x = np.tile(np.linspace(0, 10, 40), 8)
    y = x + np.random.default_rng(0).normal(0, 0.2, len(x))
    y[20] *= 10
    campaign = Campaign(pd.DataFrame({"x": x, "y": y}), "y")
    assert campaign.suspects.index.tolist() == [20]
    np.testing.assert_allclose(campaign.predict()["y_mean"], x, atol=0.2)


@pytest.mark.parametrize("replicate_count", [7, 8])
def test_censoring_survives_averaging_of_replicates(replicate_count):
    x = np.tile(np.linspace(0, 10, 40), replicate_count)
    y = x + np.random.default_rng(0).normal(0, 0.2, len(x))
    cells = [">7" if value > 7 else round(value, 2) for value in y]
    means = Campaign(pd.DataFrame({"x": x, "y": cells}), "y").predict()["y_mean"]
    assert means[39] > 7.5
    np.testing.assert_allclose(means[:26], x[:26], atol=0.25)


def test_constrained_outcome_accepts_censored_values_and_status_keywords():
    table = create_table()
    impurity = pd.Series(["<0.01" if T < 50 else f"{T / 200 - 0.2:.2f}" for T in GRID["T"]])
    table["impurity"] = impurity.where(table["y"].notna())
    table.loc[table["y"].isna().idxmax(), "impurity"] = "pending"
    campaign = Campaign(table, "y", constraints=[{"column": "impurity", "at_most": 0.22}])
    assert campaign.recommend()[["T", "time"]].values.tolist() == [[80, 8]]


@pytest.mark.parametrize("limit", [1e-6, 0.5, 1e6])
def test_constant_outcome_keeps_the_model_in_any_units(limit):
    table = create_table().assign(impurity=lambda table: 0 * table["y"])
    campaign = Campaign(table, "y", constraints=[{"column": "impurity", "at_most": limit}])
    (best,) = compute_status(campaign).recommended
    assert (best["T"], best["time"]) == (110, 8) and best["chance_feasible"] > 0.99


@pytest.mark.parametrize("noise", [0, 1e-3])
@pytest.mark.parametrize("options", [{}, {"feature_sets": [["a", "b"]]}])
def test_declared_noise_bounds_the_posterior_variance(noise, options):
    generator = np.random.default_rng(0)
    points = np.vstack(
        [generator.uniform(-10, 10, (15, 2)), generator.normal([1, 3], 0.15, (15, 2))]
    )
    a, b = points.round(3).T
    table = pd.DataFrame({"a": a, "b": b, "y": (a + 2 * b - 7) ** 2 + (2 * a + b - 5) ** 2 - 50})
    campaign = Campaign(table, minimize="y", noise=noise, **options)
    predictions = campaign.predict()
    np.testing.assert_allclose(predictions["y_mean"], table["y"], atol=2e-3)
    # Variances are differences of numbers of order var(y), so they have a rounding error.
    assert predictions["y_sd"].max() ** 2 < noise**2 + 1e-11 * table["y"].var()
    assert campaign.recommend().index[0] == table["y"].idxmin()
    assert campaign.remaining_mocu() < 1e-3


@pytest.mark.parametrize(
    ("name", "upper_bound"),
    [
        ("yield (%)", 106),
        ("Isolated yield of 3a / %", 106),
        ("% conversion", 106),
        ("relative yield (%)", np.inf),
        ("yield strain (%)", np.inf),
        ("capacity retention (%)", np.inf),
        ("yield at 5% O2", np.inf),
    ],
)
def test_only_percent_fractions_are_bounded_and_results_extend_the_bound(name, upper_bound):
    table = pd.DataFrame({"T": range(6), name: [60, 75, 88, 98, 103, None]})
    campaign = Campaign(table, name)
    assert campaign.scales[name].bounds[1] == upper_bound
    assert campaign.predict().iloc[4, 0] == pytest.approx(103, abs=1)
    assert campaign.suspects.empty


def test_remaining_mocu_with_a_constraint_is_an_attainable_gain():
    table = create_table()
    table["z"] = create_table(0 * TREND, 1, seed=0)["y"]
    campaign = Campaign(table, minimize="y", constraints=[{"column": "z", "at_least": 1.2}])
    (best,) = compute_status(campaign).recommended
    assert campaign.remaining_mocu() < best["y_95%"] - TREND.min() + 0.3
