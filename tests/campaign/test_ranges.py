"""Ranges and constraints, against enumeration."""

import itertools
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from botorch_mocu import MOCU, Campaign
from botorch_mocu.exceptions import InputError
from botorch_mocu.report.status import compute_status
from botorch_mocu.space import parameter_space
from tests.reference import tensor


def create_empty_campaign(ranges, **options):
    return Campaign(pd.DataFrame(columns=[*ranges, "y"]), "y", ranges=ranges, **options)


def to_decimal(number):
    return Decimal(repr(float(number)))


def enumerate_values(definition):
    if "values" in definition:
        return definition["values"]
    low, high = map(to_decimal, definition["between"])
    step = to_decimal(definition["step"])
    return [float(low + k * step) for k in range(int((high - low) / step) + 1)]


def satisfies_constraint(design, constraint):
    """Test `constraint` in decimal arithmetic, which is exact for the printed numbers."""
    if "one_of" in constraint:
        return design[constraint["column"]] in constraint["one_of"]
    total = sum(design[name] != 0 for name in constraint.get("nonzero", ()))
    total += sum(
        to_decimal(w) * to_decimal(design[name]) for name, w in constraint.get("sum", {}).items()
    )
    lower, upper = (
        constraint.get(key, constraint.get("equals")) for key in ("at_least", "at_most")
    )
    return (lower is None or total >= to_decimal(lower)) and (
        upper is None or total <= to_decimal(upper)
    )


def enumerate_designs(ranges, constraints):
    product = itertools.product(*map(enumerate_values, ranges.values()))
    designs = (dict(zip(ranges, design, strict=True)) for design in product)
    return [
        design
        for design in designs
        if all(satisfies_constraint(design, constraint) for constraint in constraints)
    ]


@st.composite
def draw_space(draw):
    ranges = {}
    for name in "abcd"[: draw(st.integers(2, 4))]:
        step = draw(st.sampled_from([0.1, 0.25, 1, 2, 5]))
        low = draw(st.sampled_from([0, 0, 1, -2]))
        discrete = {
            "values": draw(st.lists(st.integers(0, 12), min_size=2, max_size=5, unique=True))
        }
        stepped = {"between": [low, low + step * draw(st.integers(2, 8))], "step": step}
        ranges[name] = draw(st.sampled_from([stepped, stepped, discrete]))
    column_subsets = st.lists(st.sampled_from(list(ranges)), min_size=2, unique=True)
    limit_kinds = st.sampled_from(["equals", "at_most", "at_least"])
    constraints = []
    for _ in range(draw(st.integers(0, 2))):
        weights = {name: draw(st.sampled_from([1, 1, -1, 2, 0.5])) for name in draw(column_subsets)}
        attainable_total = sum(
            w * draw(st.sampled_from(enumerate_values(ranges[n]))) for n, w in weights.items()
        )
        total = round(attainable_total + draw(st.sampled_from([0, 0, 0, 0.05])), 6)
        constraints.append({"sum": weights, draw(limit_kinds): total})
    if draw(st.booleans()):
        constraints.append(
            {"nonzero": draw(column_subsets), draw(limit_kinds): draw(st.integers(1, 2))}
        )
    ranges |= {"gas": {"values": ["Ar", "N2", "air"]}, "stir": {"values": [True, False]}}
    if draw(st.booleans()):
        constraints.append({"column": "gas", "one_of": ["Ar", "N2"]})
    return ranges, constraints


def evaluate_objective(frame):
    numbers = frame.filter(items=list("abcde")).to_numpy(float)
    return np.sin(numbers @ np.linspace(0.1, 0.5, numbers.shape[1])) + 0.5 * (frame["gas"] == "N2")


@pytest.mark.parametrize("is_searched", [False, True])
@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(draw_space())
def test_suggestions_are_new_designs_of_the_space(is_searched, space):
    ranges, constraints = space
    remaining = {tuple(design.values()) for design in enumerate_designs(ranges, constraints)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parameter_space, "MAX_ENUMERATED_POINTS", 0 if is_searched else 10_000)
        if not remaining:
            with pytest.raises(InputError, match="No design meets"):
                create_empty_campaign(ranges, constraints=constraints)
            return
        campaign = create_empty_campaign(ranges, constraints=constraints)
        for n in (4, 2):
            if remaining:
                batch = campaign.ask(min(n, len(remaining)))
                for design in batch[list(ranges)].itertuples(index=False, name=None):
                    remaining.remove(design)
                campaign.tell(batch.assign(y=evaluate_objective(batch)))


@pytest.mark.parametrize("is_searched", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_pick_matches_the_best_enumerated_design(seed, is_searched, monkeypatch):
    ranges = {name: {"between": [0, 12], "step": 1} for name in "abcde"}
    constraints = [{"sum": dict.fromkeys("abcde", 1), "equals": 12}]
    numbers = [amounts for amounts in itertools.product(range(13), repeat=4) if sum(amounts) <= 12]
    table = pd.DataFrame(
        [(*amounts, 12 - sum(amounts)) for amounts in numbers], columns=list("abcde")
    )
    table = table.merge(pd.DataFrame({"gas": ["Ar", "N2", "air"]}), how="cross")
    measured = table.sample(15, random_state=seed).assign(y=evaluate_objective)
    monkeypatch.setattr(parameter_space, "MAX_ENUMERATED_POINTS", 0 if is_searched else 10_000)
    ranges["gas"] = {"values": ["Ar", "N2", "air"]}
    campaign = Campaign(measured, "y", ranges=ranges, constraints=constraints, final_choice="any")
    data = campaign.study.data
    pick = campaign.ask()
    X = data.encode_inputs(table)
    acqf = MOCU(campaign.model, X)
    ranking = (
        campaign.model.posterior(X[:, None]).quantile(tensor([0.99])).flatten().neg().argsort()
    )
    values = acqf(X[ranking[:600], None]).detach()
    assert acqf(data.encode_inputs(pick)[:, None]).item() > 0.99 * values.max()


def test_integer_mixture_satisfies_sum_and_cardinality_constraints():
    components = [f"p{i}" for i in range(10)]
    constraints = [
        {"sum": dict.fromkeys(components, 1), "equals": 100},
        {"nonzero": components, "at_most": 4},
    ]
    campaign = create_empty_campaign(
        {name: {"between": [0, 100], "step": 1} for name in components}, constraints=constraints
    )
    for round_index in range(4):
        batch = campaign.ask(8)
        assert all(
            satisfies_constraint(row, constraint)
            for _, row in batch.iterrows()
            for constraint in constraints
        )
        assert (batch[components].dtypes == "int64").all()
        assert round_index > 0 or batch[components].any().all()
        campaign.tell(batch.assign(y=-(batch["p2"] - 60).pow(2) - (batch["p7"] - 40).pow(2)))
    assert not campaign.table.duplicated(components).any()
    assert (campaign.recommend()[["p2", "p7"]] - [60, 40]).abs().max(axis=None) <= 8


@pytest.mark.parametrize(("total", "exists"), [(7 * 13 + 11 * 5003, True), (59, False), (60, True)])
def test_infeasibility_is_reported_only_without_a_solution(total, exists):
    ranges = {"a": {"between": [0, 7e5], "step": 7}, "b": {"between": [0, 11e5], "step": 11}}
    options = {"constraints": [{"sum": ["a", "b"], "equals": total}]}
    ranges["c"] = [0, 1]
    if exists:
        batch = create_empty_campaign(ranges, **options).ask(3)
        assert (batch["a"] + batch["b"] == total).all()
    else:
        with pytest.raises(InputError, match="No design meets"):
            create_empty_campaign(ranges, **options)


def test_continuous_ranges_meet_two_sums_and_an_ordering():
    constraints = [
        {"sum": {"a": 1, "b": 1, "c": 1, "d": 1}, "equals": 100},
        {"sum": {"a": 0.7, "b": 1.3, "c": 2.9}, "equals": 120},
        {"sum": {"a": 1, "b": -1}, "at_least": 5},
    ]
    batch = create_empty_campaign(
        {n: [0, 100] for n in "abc"} | {"d": {"values": [0, 10, 20]}}, constraints=constraints
    ).ask(6)
    np.testing.assert_allclose(
        batch[list("abcd")] @ [[1, 0.7], [1, 1.3], [1, 2.9], [1, 0]], [[100, 120]] * 6, 1e-10
    )
    assert (batch["a"] - batch["b"] >= 5).all() and batch["d"].nunique() == 3


@pytest.mark.parametrize("seed", range(3))
def test_first_batch_covers_the_ranges_and_balances_the_categories(seed):
    ranges = {
        name: {"values": [f"{name}{i}" for i in range(n)]}
        for name, n in zip("LBS", (6, 4, 4), strict=True)
    }
    ranges |= {"T": {"between": [40, 110], "step": 5}, "dose": [1e-6, 1e-1]}
    batch = create_empty_campaign(ranges, seed=seed).ask(8)
    assert [sorted(batch[name].value_counts()) for name in "LBS"] == [
        [1, 1, 1, 1, 2, 2],
        [2] * 4,
        [2] * 4,
    ]
    assert batch["T"].min() <= 50 and batch["T"].max() >= 100 and batch["T"].nunique() >= 7
    assert set(np.floor(np.log10(batch["dose"]))) >= {-6, -5, -4, -3, -2}


@pytest.mark.parametrize("has_candidates", [False, True])
def test_wide_range_feature_is_log_scaled(has_candidates):
    doses = pd.DataFrame({"dose": np.logspace(-6, -1, 51)})
    table = doses.assign(y=20 - ((np.log10(doses["dose"][::10]) + 4.4) ** 2))
    options = {} if has_candidates else {"ranges": {"dose": [1e-6, 1e-1]}}
    campaign = Campaign(table if has_candidates else table.dropna(), "y", **options)
    assert np.log10(campaign.recommend()["dose"].item()) == pytest.approx(-4.4, abs=0.2)
    assert compute_status(campaign).overview["in_logs"] == ["dose"]
    linear_table = pd.DataFrame({"x": np.linspace(1e-4, 1, 50)}).assign(y=pd.Series([1, 2, 4]))
    assert compute_status(Campaign(linear_table, "y")).overview["in_logs"] == []


def test_formula_receives_raw_values_of_a_log_scaled_feature():
    table = pd.DataFrame({"c": np.logspace(-3, 1, 30)})
    table["y"] = (3 * table["c"] ** 0.5)[:20:4]
    formula = {"formula": "a * sqrt(c)", "coefficients": {"a": [0, 6]}}
    predicted = Campaign(table, "y", knowledge=[formula]).predict()["y_mean"]
    assert predicted.iloc[-1] == pytest.approx(3 * 10**0.5, rel=0.15)


def test_boolean_synonyms_are_parsed(tmp_path):
    path = tmp_path / "runs.csv"
    ranges = {"A": [0, 100], "stir": {"values": [True, False]}}
    path.write_text("A,stir,y\n10,TRUE,6\n20,no,2\n50,yes,9\n70,False,3\n")
    campaign = Campaign(path, "y", ranges=ranges)
    campaign.tell(campaign.ask().assign(y=8.0))
    campaign.save(tmp_path / "saved.json")
    assert Campaign.load(tmp_path / "saved.json").recommend()["stir"].tolist() == [True]
    path.write_text("A,stir,y\n10,maybe,6\n")
    with pytest.raises(InputError, match="'stir': 'maybe' is neither true nor false"):
        Campaign(path, "y", ranges=ranges)


@pytest.mark.parametrize("condition", [{"equals": "ArCl"}, {"one_of": ["ArCl"]}])
def test_rows_excluded_by_a_category_constraint_still_train_the_model(condition):
    table = pd.DataFrame(itertools.product(["ArI", "ArCl"], range(10)), columns=["substrate", "T"])
    table["y"] = (90 - (table["T"] - 7) ** 2 - 40 * (table["substrate"] == "ArCl"))[:12]
    campaign = Campaign(table, "y", constraints=[{"column": "substrate", **condition}])
    assert set(campaign.ask(3)["substrate"]) == {"ArCl"}
    assert campaign.recommend().index[0] >= 15  # where ArI did well
    status = compute_status(campaign)
    assert [status.to_dict()[key][0]["y"] for key in ("best_measured", "better_outside")] == [
        14,
        90,
    ]
    with pytest.raises(InputError, match="Did you mean 'ArCl'"):
        Campaign(table, "y", constraints=[{"column": "substrate", "equals": "ArCl2"}])


@pytest.mark.parametrize(("outside", "is_reported"), [(98, True), (60, False)])
def test_result_outside_the_ranges_is_reported_if_it_is_better(outside, is_reported):
    table = pd.DataFrame({"T": [40, 60, 80, 100, 115], "y": [10, 30, 55, 70, outside]})
    status = compute_status(Campaign(table, "y", ranges={"T": [40, 110]}))
    assert status.best_measured[0]["y"] == 70 and status.recommended[0]["T"] <= 110
    assert [row["T"] for row in status.better_outside] == ([115] if is_reported else [])


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ({"between": [0, 1], "step": 0}, "ranges.x is invalid: the step must be positive"),
        ({"between": [0, 1], "step": 2}, "fit within"),
        ({"between": [0, 1], "log": True}, "positive to be in logs"),
        ({"between": [1, 0]}, r"\[low, high\]"),
        ({"step": 1}, "needs between"),
        ({"between": [0, 1], "steps": 1}, "Did you mean 'step'"),
    ],
)
def test_invalid_range_is_named_in_the_error(definition, message):
    with pytest.raises(InputError, match=message):
        create_empty_campaign({"x": definition})


@pytest.mark.parametrize(
    "definition", [{"between": [40, 100], "step": 5}, {"values": [40, 95, 100]}]
)
@pytest.mark.parametrize(("reading", "is_best"), [(95.2, True), (100.3, True), (97.5, False)])
def test_reading_near_a_setting_counts_as_that_setting(definition, reading, is_best):
    table = pd.DataFrame({"T": [39.8, 40.1, 94.9, reading], "t": [1, 5, 1, 8], "y": [1, 3, 4, 9]})
    status = compute_status(Campaign(table, "y", ranges={"T": definition, "t": [1, 9]}))
    assert status.best_measured[0]["y"] == (9 if is_best else 4)
    assert len(status.better_outside) == (not is_best)


@pytest.mark.parametrize(
    "weights,step,limits,total_range",
    [
        ([1] * 4, None, {"at_most": 100}, (0, 100)),
        ([1] * 4, None, {"at_least": 300}, (300, 400)),
        ([1] * 4, None, {"at_least": 60, "at_most": 100}, (60, 100)),
        ([1, 2, 5], None, {"at_most": 100}, (0, 100)),
        ([1] * 4, 10, {"at_most": 100}, (0, 100)),
        ([1] * 6, 1, {"at_most": 100}, (0, 100)),
        ([1] * 15, None, {"at_most": 100}, (0, 100)),
        ([1] * 15, 5, {"at_most": 100}, (0, 100)),
    ],
)
def test_first_batch_varies_a_limited_total(weights, step, limits, total_range):
    terms = {f"part {i}": weight for i, weight in enumerate(weights)}
    ranges = {name: {"between": [0, 100]} | ({"step": step} if step else {}) for name in terms}
    batch = create_empty_campaign(ranges, constraints=[{"sum": terms, **limits}]).ask(12)[
        list(terms)
    ]
    low, high = total_range
    fractions = (batch.to_numpy(float) @ weights - low) / (high - low)
    counts, _ = np.histogram(fractions, [-1e-9, 1 / 3, 2 / 3, 1 + 1e-9])
    assert counts.sum() == 12 and counts.min() >= 2
    assert (np.abs(fractions - 0.5) > 0.49).sum() <= 3
    assert batch.nunique().min() > 1


def test_first_batch_varies_a_limited_subtotal_of_a_mixture():
    names = list("abcd")
    constraints = [{"sum": names, "equals": 100}, {"sum": names[:2], "at_most": 30}]
    batch = create_empty_campaign({name: [0, 100] for name in names}, constraints=constraints).ask(
        12
    )
    assert batch[names].sum(axis=1).tolist() == pytest.approx([100] * 12)
    assert np.histogram(batch["a"] + batch["b"], [0, 10, 20, 29.5])[0].min() >= 2
    assert batch["c"].min() < 15 and batch["c"].max() > 65
