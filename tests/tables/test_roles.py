"""Different designs are never merged, and no outcome leaks in as a feature."""

import numpy as np
import pandas as pd
import pytest

from botorch_mocu import Campaign
from botorch_mocu.exceptions import InputError
from botorch_mocu.report.status import compute_status
from botorch_mocu.tables import ColumnSpec, RawTable, parse_table

RNG = np.random.default_rng(0)
UNIQUE_INTEGERS = RNG.choice(5000, 60, replace=False)
RANDOM_FLOATS = RNG.random(60)


def create_campaign(name, cells, has_repeated_x=True, **options):
    """Create a campaign. With `has_repeated_x`, rows 30 apart differ only in `name`."""
    x = np.tile(np.linspace(0, 1, 30) ** 1.1, 2) if has_repeated_x else RANDOM_FLOATS
    y = np.where(np.arange(60) % 7 == 0, np.sin(np.arange(60.0)), np.nan)
    return Campaign(pd.DataFrame({"x": x, name: cells, "y": y}), "y", **options)


@pytest.mark.parametrize("has_repeated_x", [True, False])
@pytest.mark.parametrize(
    "name,cells",
    [
        ("additive", np.repeat(["-", "LiCl"], 30)),
        ("cation", np.repeat(["NA", "K"], 30)),
        ("ACID", np.repeat(["HCl", "TFA"], 30)),
        ("reference electrode", np.repeat(["SCE", "SHE"], 30)),
        ("reference", np.repeat(["SCE", "SHE"], 30)),
        ("date palm fibre", np.repeat(["raw", "washed"], 30)),
        ("catalyst id", np.repeat(["Pd", "Pt"], 30)),
        ("ligandID", np.repeat([3, 1, 7], 20)),
        ("polytype", np.repeat(["4H", "6H", "3C"], 20)),
        ("Reynolds number", UNIQUE_INTEGERS),
        ("T", [f"{k} K" for k in UNIQUE_INTEGERS]),
        ("T (K)", RNG.permutation(60) + 300),
        ("pressure", 10.0 ** -np.arange(60)),
    ],
)
def test_feature_resembling_metadata_is_kept(name, cells, has_repeated_x):
    campaign = create_campaign(name, cells, has_repeated_x)
    assert campaign.features == ["x", name] and len(campaign.study.data.encoded_X) == 60


def test_quantities_are_numeric_and_id_codes_are_categorical():
    assert create_campaign("T", [f"{k}K" for k in UNIQUE_INTEGERS]).study.user_table.values[
        "T"
    ].tolist() == list(UNIQUE_INTEGERS)
    assert (
        create_campaign("ligand id", np.repeat([3, 1, 7], 20)).study.data.encoded_X.shape[1]
        == 1 + 3
    )


@pytest.mark.parametrize(
    "name,cells",
    [
        ("ligand", [f"L{i}" for i in range(60)]),
        ("catalyst id", UNIQUE_INTEGERS),
        ("layers", np.arange(60)),
        ("temperature", RNG.permutation(60) + 300),
        ("ratio", np.repeat(["2024-01-02", "2024-01-03"], 30)),
        ("Cu", np.where(RNG.random(60) < 0.7, np.nan, RNG.random(60))),
        ("additive", np.repeat(["", "LiCl"], 30)),
        ("dose", [f"{value:.3f}x10^-3" for value in RANDOM_FLOATS]),
        ("Zr", np.r_[1.5, [0] * 6, 2.5, [0] * 6, 4, [0] * 45]),
    ],
)
def test_ambiguous_column_raises_unless_ignored(name, cells):
    with pytest.raises(InputError, match=f"(?s)olumn '{name}'.*--ignore"):
        create_campaign(name, cells)
    campaign = create_campaign(name, cells, ignore=name)
    assert campaign.features == ["x"] and campaign.ignored == {name: "ignored on request"}


@pytest.mark.parametrize(
    "name,cells",
    [
        ("Sample ID", [f"A-{i:03}" for i in range(60)]),
        ("run", UNIQUE_INTEGERS),
        ("sample", [f"S{i % 30}" for i in range(60)]),
        ("Unnamed: 0", np.arange(60)),
        ("Notes", ["repeat", ""] * 30),
        ("date", np.repeat(["01/02/2024", "03/02/2024"], 30)),
        ("hardness", np.where(np.arange(60) % 7 == 0, RANDOM_FLOATS, np.nan)),
    ],
)
def test_metadata_does_not_separate_replicates(name, cells):
    campaign = create_campaign(name, cells)
    assert list(campaign.ignored) == [name] and len(campaign.study.data.encoded_X) == 30


def test_formula_column_distinguishes_alloys():
    formulas = ["Ni50Ti50", "Ni45Ti50Cu5", "Ni40Ti50Cu10", "Ni50Ti40Hf10", "Ni38Ti50Cu12"]
    frame = pd.DataFrame(
        {"formula": formulas, "anneal": [450, 450, 450, 500, 450], "y": [30, 18, 6, 45, None]}
    )
    (best,) = compute_status(Campaign(frame, minimize="y")).best_measured
    assert (best["formula"], best["y"]) == ("Ni40Ti50Cu10", 6)


@pytest.mark.parametrize("total,blank", [(100, np.nan), (1, "-")])
def test_blanks_in_composition_are_zeros(total, blank):
    rng = np.random.default_rng(1)
    minor_amounts = (rng.random((40, 3)) * (rng.random((40, 3)) < 0.3) * total / 5).round(3)
    minor_amounts[10:, 2] = 0  # Only the first rows have Hf.
    with_zeros = pd.DataFrame(minor_amounts, columns=["Cu", "Pd", "Hf"]).assign(
        Ni=total - minor_amounts.sum(1)
    )
    with_zeros = with_zeros.assign(T=rng.random(40), y=pd.Series(rng.random(10)))
    with_zeros["hardness"] = with_zeros["y"][:8] / 1e4
    with_blanks = with_zeros.astype(object).mask(with_zeros == 0, blank)
    campaign = Campaign(with_blanks, "y")
    assert (
        campaign.features == ["Cu", "Pd", "Hf", "Ni", "T"] and "count as 0" in campaign.remarks[0]
    )
    pd.testing.assert_frame_equal(campaign.predict(), Campaign(with_zeros, "y").predict())


def create_table_with_column(compute_column, measured_count):
    rng = np.random.default_rng(2)
    frame = pd.DataFrame(rng.random((80, 2)), columns=["a", "b"])
    frame["y"] = pd.Series(rng.normal(20, 3, measured_count).round(2))
    return frame.assign(other=compute_column(frame["y"]))


@pytest.mark.parametrize(
    "compute_column,measured_count",
    [
        (lambda y: (50 + 3 * y).fillna(0), 15),
        (lambda y: (y * 0 + np.resize(RANDOM_FLOATS, 80)).fillna(0), 15),
        (lambda y: (y.fillna(0) - 20) / 3, 15),
        (lambda y: (1 / y).astype(object).fillna("#DIV/0!"), 15),
        (lambda y: y / y.max(), 80),
        (lambda y: (y / y.max()).round(2), 80),
        (lambda y: 32 - 1.8 * y, 80),
        (lambda y: (145 * y).fillna(0), 79),
    ],
)
def test_outcome_column_is_excluded(compute_column, measured_count):
    assert Campaign(create_table_with_column(compute_column, measured_count), "y").features == [
        "a",
        "b",
    ]


@pytest.mark.parametrize(
    "compute_column,measured_count",
    [(np.log, 80), (pd.Series.rank, 80), (lambda y: (y > 20).astype(int), 15)],
)
def test_possible_outcome_column_raises(compute_column, measured_count):
    with pytest.raises(InputError, match="Column 'other'.*--ignore"):
        Campaign(create_table_with_column(compute_column, measured_count), "y")


def test_setting_specified_in_advance_is_kept():
    frame = create_table_with_column(lambda y: np.r_[[300, 400] * 8, [500] * 64], 16)
    assert Campaign(frame.assign(y=2 * frame["a"][:16]), "y").features == ["a", "b", "other"]


@pytest.mark.parametrize(
    "columns,expected",
    [
        (["Strength (MPa)", "strength / density"], "Strength (MPa)"),
        (["strength (sd)", "strength [N/mm²]"], "strength [N/mm²]"),
        (["strength / MPa"], "strength / MPa"),
        (["strength (mAh/g)", "strength (normalised)"], "strength (mAh/g)"),
        (["strength / density"], None),
        (["strength / m", "m"], None),
        (["strength (predicted)"], None),
        (["Strength (MPa)", "strength (ksi)"], None),
    ],
)
def test_abbreviated_name_matches_only_unit_suffix(columns, expected):
    frame = pd.DataFrame({"x": [1, 2.5, 3], **dict.fromkeys(columns, [5, 4, None])})
    if expected:
        assert Campaign(frame, "strength").targets == [expected]
    else:
        with pytest.raises(InputError, match="no column 'strength'"):
            Campaign(frame, "strength")


def test_published_tables_use_all_their_design_columns(real_tables):
    index = pd.read_csv(real_tables / "index.csv")
    index = index[index["kind"].isin(["process", "mixture", "reaction", "features"])]
    for name, target in zip(index["name"], index["target"], strict=True):
        campaign = Campaign(real_tables / f"{name}.csv", target)
        full = campaign.table
        expected_features = [column for column in full if column != target]
        assert campaign.features == expected_features and not campaign.remarks, name
        rows = np.arange(len(full))
        for is_candidate in (
            rows >= 10,
            rows >= len(full) - 10,
            rows < len(full) / 2,
            rows % 9 > 0,
        ):
            table = RawTable(full.assign(**{target: full[target].mask(is_candidate, "")}))
            assert parse_table(table, ColumnSpec([target])).roles.features == expected_features, (
                name
            )
