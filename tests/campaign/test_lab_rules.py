"""Conditional constraints, inactive factors, least amounts, named substances and shared values."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from botorch_mocu import Campaign
from botorch_mocu.cli import app
from botorch_mocu.exceptions import InputError

PRICES = {"water": 1, "toluene": 3, "DCM": 5}
ALCOHOLS = {"methanol": "CO", "ethanol": "CCO", "octanol": "CCCCCCCCO", "nonanol": "CCCCCCCCCO"}
IS_DCM = {"column": "solvent", "one_of": ["DCM"]}
HAS_SALT = {"column": "salt", "at_least": 0.5}
# Each constraint, with an independent test of suggested rows.
CONSTRAINTS = {
    "boiling": (
        {"when": IS_DCM, "then": {"column": "T", "at_most": 40}},
        lambda f: (f["solvent"] != "DCM") | (f["T"] <= 40),
    ),
    "dry": (
        {"when": IS_DCM, "then": {"column": "salt", "equals": 0}},
        lambda f: (f["solvent"] != "DCM") | (f["salt"] == 0),
    ),
    "pair": (
        {"when": {"column": "T", "at_least": 80}, "then": {"column": "ion", "one_of": ["Na"]}},
        lambda f: (f["T"] < 80) | (f["ion"] != "K"),
    ),
    "total": (
        {
            "when": {"column": "solvent", "equals": "water"},
            "then": {"sum": ["salt", "acid"], "equals": 3},
        },
        lambda f: (f["solvent"] != "water") | np.isclose(f["salt"] + f["acid"], 3),
    ),
    "present": (
        {"nonzero": ["salt", "acid"], "at_least": 1},
        lambda f: f[["salt", "acid"]].max(axis=1) >= 0.5,
    ),
    "budget": (
        {"column": "price", "at_most": 8},
        lambda f: f["solvent"].map(PRICES) * (1 + f["acid"]) <= 8 + 1e-6,
    ),
    "slow": ({"column": "rate", "at_least": 15}, lambda f: ~(f["rate"] < 15)),
}


def create_campaign(ranges, rows=(), **options):
    return Campaign(pd.DataFrame(rows, columns=[*ranges, "y"]), "y", ranges=ranges, **options)


def make_ranges(is_stepped):
    step = {"step": 1} if is_stepped else {}
    return {
        "solvent": {"values": list(PRICES)},
        "T": {"between": [20, 100], "step": 20} if is_stepped else [20, 100],
        "salt": {"between": [0, 3], "min_nonzero": 0.5, **step},
        "acid": {"between": [0, 3], "min_nonzero": 0.5, **step},
        "ion": {"values": ["Na", "K"], "active_when": HAS_SALT},
        "rate": {"values": [10, 20], "active_when": HAS_SALT}
        if is_stepped
        else {"between": [10, 20], "active_when": HAS_SALT},
    }


@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    names=st.sets(st.sampled_from(sorted(CONSTRAINTS))),
    is_stepped=st.booleans(),
    batch_constant=st.sampled_from([[], ["T"], ["solvent", "T"], ["salt"]]),
    extra=st.sampled_from(
        [
            {},
            {"cost": "price"},
            {"minimize": "price"},
            {"minimize": "price", "objective_weights": {"y": 1, "price": 2}},
        ]
    ),
)
def test_suggestions_are_feasible_and_new(
    tmp_path_factory, names, is_stepped, batch_constant, extra
):
    ranges = make_ranges(is_stepped)
    campaign = create_campaign(
        ranges,
        constraints=[CONSTRAINTS[name][0] for name in sorted(names)],
        computed={"unit": {"column": "solvent", "values": PRICES}, "price": "unit * (1 + acid)"},
        batch_constant=batch_constant,
        **extra,
    )

    def check_rows(rows):
        for name in names:
            assert CONSTRAINTS[name][1](rows).all(), name
        amounts = rows[["salt", "acid"]]
        assert ((amounts == 0) | (amounts >= 0.5)).all(axis=None)
        assert rows[["ion", "rate"]].notna().eq(rows["salt"] > 0, axis=0).all(axis=None)
        assert rows["rate"].dropna().between(10, 20).all()
        assert np.allclose(rows["price"], rows["solvent"].map(PRICES) * (1 + rows["acid"]))

    for _ in range(2):
        batch = campaign.ask(4)
        check_rows(batch)
        assert (batch[batch_constant].nunique() == 1).all()
        campaign.tell(batch.assign(y=batch["T"] / 10 + 3 * batch["salt"] - batch["acid"] ** 2))
        assert not campaign.table.duplicated(list(ranges)).any()
    path = tmp_path_factory.mktemp("saved") / "campaign.json"
    campaign.save(path)
    check_rows(Campaign.load(path).recommend())


@pytest.mark.parametrize("is_stepped", [True, False])
def test_conflicting_rules_are_named(is_stepped):
    constraints = [IS_DCM, *(CONSTRAINTS[name][0] for name in ("present", "boiling"))]
    constraints.append({"column": "T", "at_least": 60})
    expected = (
        r"These rules conflict: solvent is DCM\. If solvent is DCM, then T is at most 40\. "
        r"T is at least 60\.$"
    )
    with pytest.raises(InputError, match=expected):
        create_campaign(make_ranges(is_stepped), constraints=constraints)


def test_conditional_constraint_filters_a_table():
    frame = pd.DataFrame({"solvent": ["DCM", "water"] * 4, "T": np.repeat([20, 40, 60, 80], 2)})
    frame["y"] = (frame["T"] + 5.0 * (frame["solvent"] == "DCM")).where(
        np.ones(8) == [1, 0, 1, 1, 0, 0, 1, 0]
    )
    campaign = Campaign(frame, "y", constraints=[CONSTRAINTS["boiling"][0]])
    assert set(campaign.ask(3).index) == {1, 5, 7}
    assert campaign.recommend()["solvent"].item() == "water"
    constraints = [IS_DCM, CONSTRAINTS["boiling"][0], {"column": "T", "at_least": 60}]
    with pytest.raises(InputError, match="No row meets the constraints. These rules conflict"):
        Campaign(frame, "y", constraints=constraints)


def test_conditional_branch_keeps_its_share_of_a_first_batch():
    ranges = {"solvent": {"values": list(PRICES)}, "T": [20, 100], "hours": [1, 12]}
    batch = create_campaign(ranges, constraints=[CONSTRAINTS["boiling"][0]]).ask(12)
    temperatures = batch["T"][batch["solvent"] == "DCM"]
    assert len(temperatures) >= 3 and temperatures.max() <= 40 and temperatures.min() < 30


def test_value_of_an_inactive_factor_has_no_effect():
    ranges = {name: make_ranges(True)[name] for name in ("T", "salt", "ion", "rate")}
    rows = [(20, 1, "K", 10, 3), (60, 2, "Na", 20, 5), (80, 1, "Na", 10, 6)]
    campaigns = [
        create_campaign(ranges, [*rows, (40, 0, *first, 8), (40, 0, *second, 9)])
        for first, second in [(("K", 10), ("Na", 20)), ((None, None), ("-", 99))]
    ]
    pd.testing.assert_frame_equal(campaigns[0].predict(), campaigns[1].predict())
    assert campaigns[0].study.data.is_measured.sum() == 4
    assert campaigns[0].study.count_available() == 5 * (1 + 3 * 2 * 2)
    with pytest.raises(InputError, match="Row 0, column 'ion'.*needs a value"):
        create_campaign(ranges, [(20, 1, None, 10, 3)])


def test_suggest_writes_inactive_factors_as_empty_cells(tmp_path):
    (tmp_path / "lab.csv").write_text("salt,ion,rate,stirred,y\n")
    condition = 'active_when = { column = "salt", at_least = 1 }'
    (tmp_path / "lab.toml").write_text(
        'maximize = "y"\n[ranges]\nsalt = { values = [0, 1] }\n'
        f'ion = {{ values = ["Na"], {condition} }}\nrate = {{ values = [5], {condition} }}\n'
        f"stirred = {{ values = [true, false], {condition} }}\n"
    )
    arguments = ["suggest", tmp_path / "lab.csv", "--config", tmp_path / "lab.toml", "-n", 3]
    CliRunner().invoke(app, list(map(str, [*arguments, "-o", tmp_path / "next.csv"])))
    lines = sorted((tmp_path / "next.csv").read_text().splitlines()[1:])
    assert lines == ["0,,,,pending", "1,Na,5,FALSE,pending", "1,Na,5,TRUE,pending"]


@pytest.mark.parametrize(("option", "least"), [({"min_nonzero": 0.25}, 0.25), ({}, 0.05)])
def test_trace_never_counts_as_present(option, least):
    amount = {"between": [0, 5], **option}
    ranges = {"resin": [60, 100], "filler": [0, 35], "p": amount, "q": amount}
    constraints = [{"sum": list(ranges), "equals": 100}, {"nonzero": ["p", "q"], "at_least": 1}]
    campaign = create_campaign(ranges, constraints=constraints)
    batch = campaign.ask(12)
    campaign.tell(batch.assign(y=80 + 0.3 * batch["filler"] - 8 * batch["p"] - 9 * batch["q"]))
    rows = pd.concat([batch, campaign.ask(4), campaign.recommend()])
    assert rows[["p", "q"]].max(axis=1).min() == pytest.approx(least, abs=0.01)
    assert (rows[["p", "q"]].replace(0, np.inf) >= least).all(axis=None)
    assert np.allclose(rows[list(ranges)].sum(axis=1), 100)


def test_least_amounts_can_prove_a_region_empty():
    amount = {"between": [0, 5], "min_nonzero": 2}
    with pytest.raises(InputError, match="No design meets.*cannot be met: p . q is exactly 1"):
        create_campaign({"p": amount, "q": amount}, constraints=[{"sum": ["p", "q"], "equals": 1}])


def test_model_sees_the_structure_of_a_named_substance():
    pytest.importorskip("rdkit")
    rows = [(name, T, y + T) for name, y in [("methanol", 0), ("octanol", 50)] for T in (1, 2, 3)]
    named = create_campaign({"alcohol": {"values": ALCOHOLS}, "T": {"values": [1, 2, 3]}}, rows)
    by_smiles = create_campaign(
        {"alcohol": {"values": list(ALCOHOLS.values())}, "T": {"values": [1, 2, 3]}},
        [(ALCOHOLS[name], T, y) for name, T, y in rows],
    )
    assert named.read_as["alcohol"] == "smiles"
    means = named.ask(6).groupby("alcohol")["y_mean"].mean()
    assert means["nonanol"] > means["ethanol"] + 5
    expected = by_smiles.ask(6).groupby("alcohol")["y_mean"].mean()
    assert means.tolist() == pytest.approx(expected[means.index.map(ALCOHOLS)].tolist())
    with pytest.raises(InputError, match="'alcohol' for 'ethenol'.*Did you mean 'ethanol'"):
        named.tell(pd.DataFrame({"alcohol": "ethenol", "T": 1, "y": 4}, ["added"]))


def test_shared_value_is_chosen_for_the_whole_batch():
    # At 40 the best single experiment is surrounded by poor ones; at 80 all are promising.
    x = np.linspace(0, 1, 21)
    frame = pd.DataFrame({"T": np.repeat([40, 80], 21), "x": np.tile(x, 2)})
    y = np.r_[12 - 60 * (x - 0.5) ** 2, np.full(21, 8.0)]
    is_open = np.r_[np.isin(range(21), [0, 1, 10, 19, 20]), ~np.isin(range(21), [0, 20])]
    frame["y"] = np.where(is_open, np.nan, y)
    campaign = Campaign(frame, "y", batch_constant="T")
    gains = {
        T: Campaign(frame[~is_open | (frame["T"] == T)], "y").ask(5)["score"].sum()
        for T in (40, 80)
    }
    assert campaign.ask(5)["T"].tolist() == [max(gains, key=gains.get)] * 5
    assert campaign.ask(6)["T"].tolist() == [80] * 6  # Only five rows are left at 40.
    with pytest.raises(InputError, match=r"at most 19 .* batch_constant \['T'\]"):
        campaign.ask(20)


@pytest.mark.parametrize(
    ("ranges", "options", "message"),
    [
        ({"T": {"between": [1, 5], "min_nonzero": 2}}, {}, "ranges.T.*starts at 0"),
        ({"T": {"values": [1, 5], "min_nonzero": 2}}, {}, "ranges.T is invalid"),
        (
            {"T": {"values": [1, 5], "active_when": {"column": "T", "equals": 1}}},
            {},
            "circular: 'T'",
        ),
        (
            {"T": {"values": [1, 5], "active_when": {"column": "y", "at_most": 1}}},
            {},
            "'y' needs a range",
        ),
        ({"T": {"values": {"a": "C(C", "b": "CC"}}}, {}, "range of 'T'.*not a SMILES"),
        ({"T": {"values": {"a": "OCC", "b": "CCO"}}}, {}, "range of 'T': 'a' is 'b'"),
        ({"T": {"values": {"a": 1}}}, {}, "ranges.T.values.a is invalid"),
        ({}, {"constraints": [{"when": IS_DCM}]}, r"constraints\[0\].then is invalid"),
        ({}, {"constraints": [{"when": IS_DCM, "than": IS_DCM}]}, "Did you mean 'then'"),
        ({}, {"constraints": [{"when": IS_DCM | {"one_of": "DMC"}, "then": IS_DCM}]}, "'DMC'"),
        (
            {},
            {"constraints": [{"when": IS_DCM, "then": {"column": "y", "at_most": 1}}]},
            "'y'.*outcome",
        ),
        ({}, {"batch_constant": "y"}, "'y' is in both `batch_constant` and `maximize`"),
    ],
)
def test_invalid_rules_name_the_column(ranges, options, message):
    with pytest.raises(InputError, match=message):
        create_campaign({"solvent": {"values": list(PRICES)}, **ranges}, **options)
