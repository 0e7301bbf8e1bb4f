import sys

import numpy as np
import pandas as pd
import pytest
import torch

from botorch_mocu import Campaign
from botorch_mocu.exceptions import InputError
from botorch_mocu.models.sampled.features import FeatureSpec
from botorch_mocu.models.sampled.hyperprior import sample_gp_priors
from botorch_mocu.report.status import compute_status
from botorch_mocu.space.descriptors import describe_formulas
from botorch_mocu.tables.substances import parse_composition

ALLOYS = [f"Ni{50 - cu}Ti{50 - hf}Cu{cu}Hf{hf}" for cu in range(0, 21, 2) for hf in range(0, 21, 4)]
CHAINS = ["C" * n + end for n in range(1, 16) for end in ("O", "N", "Cl", "C(=O)O", "c1ccccc1")]


def create_campaign(cells, results=(1, 2, 3), name="substance", **options):
    return Campaign(pd.DataFrame({name: cells}).assign(y=pd.Series(results)), "y", **options)


def create_screen(categories, **options):
    table = pd.DataFrame(
        [(category, t) for t in (20, 35, 60) for category in categories], columns=["substance", "t"]
    )
    return Campaign(table.assign(y=pd.Series([1, 5, 2, 4])), "y", **options)


@pytest.mark.parametrize(
    "text",
    ["(Ba0.7Ca0.3)TiO3", "Ca3 Ba7 Ti10 O30", "Ba0,7Ca0,3TiO3", "0.7BaTiO3-0.3CaTiO3"],
)
def test_equivalent_formulas_have_one_composition(text):
    assert parse_composition(text) == ((8, 0.6), (20, 0.06), (22, 0.2), (56, 0.14))


def test_hydrates_are_read_and_weight_percents_are_not():
    assert parse_composition("CuSO4·5H2O") == parse_composition("CuSO9H10")
    for text in ("Ti-6Al-4V", "Ni50Qq50", "(NiTi", "Ni1e2Ti"):
        assert parse_composition(text) is None


def test_statistics_match_pauling_electronegativities():
    mean, sd, minimum, maximum = describe_formulas(["NaCl3"]).properties[0, 1::12]
    assert [mean, sd] == pytest.approx([2.6025, 2.23 * 0.75**0.5 / 2])
    assert [minimum, maximum] == [0.93, 3.16]


def test_unmeasured_optimum_is_predicted_from_its_formula():
    cu, hf = np.mgrid[0:21:2, 0:21:4].reshape(2, -1)
    true_values = pd.Series(-((cu - 12.0) ** 2) - (hf - 8) ** 2)
    campaign = create_campaign(
        ALLOYS, true_values.drop(true_values.nlargest(3).index).sample(20, random_state=0)
    )
    assert campaign.read_as == {"substance": "formula"}
    assert true_values[campaign.recommend().index[0]] >= -4


@pytest.mark.parametrize(
    "cells,synonym", [(ALLOYS[:8], "Ti₁Ni₁"), (CHAINS[5:13], "OCC")], ids=["formula", "smiles"]
)
def test_equivalent_notations_are_one_design(cells, synonym):
    campaign = create_campaign([*cells, synonym])
    assert compute_status(campaign).designs == {"measured": 3, "pending": 0, "open": 6}
    assert 8 not in campaign.ask(5).index and len(campaign.remarks) == 1


def test_molecules_follow_a_property_of_their_structure():
    true_values = pd.Series([text.count("C") - 4.0 * text.count("O") for text in CHAINS])
    campaign = create_campaign(CHAINS, true_values.sample(15, random_state=0))
    assert compute_status(campaign).overview["read_as"] == {"substance": "smiles"}
    assert campaign.predict()["y_mean"].corr(true_values) > 0.95


@pytest.mark.parametrize(
    "cells,invalid_cell", [(ALLOYS, "Ni50Tx50"), (ALLOYS, "NaN"), (CHAINS, "C1CC(")]
)
def test_unparsable_cell_is_named_in_the_error(cells, invalid_cell):
    with pytest.raises(InputError, match=f"Row 9, column 'substance': '{invalid_cell[:3]}"):
        create_campaign([*cells[:9], invalid_cell])
    with pytest.raises(InputError, match="Row 12, column 'substance'"):
        create_campaign([*cells[:4] * 3, invalid_cell])


@pytest.mark.parametrize(
    "categories",
    [
        ["CO", "B", "N"],
        ["Co", "Ni", "Fe"],
        ["NBS", "NCS", "NIS"],
        ["P1S1", "P2S2", "P1S2"],
        ["ArCl", "ArBr", "ArI"],
        ["K2CO3", "Cs2CO3", "KOAc"],
        ["K2CO3", "Cs2CO3", "NaOH", "Et3N"],
    ],
)
def test_labels_that_merely_parse_stay_categories(categories):
    assert create_screen(categories).read_as == {"substance": "category", "t": "number"}


def test_read_as_overrides_the_inferred_kind():
    assert (
        create_screen(["CO", "CN", "CF"], read_as={"substance": "smiles"}).read_as["substance"]
        == "smiles"
    )
    assert (
        create_screen(ALLOYS[:3], read_as={"substance": "category"}).read_as["substance"]
        == "category"
    )
    with pytest.raises(InputError, match="Did you mean 'smiles'"):
        create_screen(ALLOYS[:3], read_as={"substance": "smile"})


def test_small_ligand_screen_accepts_a_control():
    ligands = ["CP(C)C", "CCP(CC)CC", "c1ccc(cc1)P(c1ccccc1)c1ccccc1", "none"]
    assert create_screen(ligands).read_as["substance"] == "smiles"
    assert len(create_screen(ligands).ask(2)) == 2
    ranges = {"substance": {"values": ligands}, "t": [20, 80]}
    campaign = Campaign(pd.DataFrame(columns=["substance", "t", "y"]), "y", ranges=ranges)
    campaign.tell(campaign.ask(4).assign(y=[1, 4, 2, 3]))
    assert set(campaign.table["substance"]) == set(ligands)
    assert campaign.ask()["substance"].iloc[0] in ligands
    assert campaign.read_as["substance"] == "smiles"


def test_formula_that_duplicates_composition_columns_is_an_identifier():
    cu, hf = np.mgrid[0:21:2, 0:21:4].reshape(2, -1)
    table = pd.DataFrame({"alloy": ALLOYS, "Cu (at%)": cu, "Hf (at%)": hf})
    table["y"] = pd.Series([1, 2])
    assert Campaign(table, "y").features == ["Cu (at%)", "Hf (at%)"]
    table = table[["alloy", "y"]].assign(t=np.random.default_rng(0).random(len(table)))
    assert Campaign(table, "y").features == ["alloy", "t"]


def test_without_rdkit_a_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "rdkit", None)
    with pytest.raises(InputError, match="pip install rdkit"):
        create_campaign(CHAINS)
    with pytest.warns(UserWarning, match="pip install rdkit"):
        assert create_screen(CHAINS[5:9]).read_as["substance"] == "category"


def test_plain_categories_are_nested_in_the_prior_of_a_screen():
    def sample_covariances(kind):
        data = create_screen(CHAINS[5:11], read_as={"substance": kind}).study.data
        features = FeatureSpec.from_encoding(data.encoding, data.encoded_X)
        generator = torch.Generator().manual_seed(0)
        prior = sample_gp_priors(data.encoded_X, data.encoded_X[:, -1], features, generator)
        points = prior.embed(data.encoded_X[data.design_of_row])[None]
        return prior.compute_covariance(points, points)[:, 0]

    differences = sample_covariances("smiles") - sample_covariances("category")
    is_plain = differences.abs().amax((1, 2)) < 1e-6
    assert 0.35 < is_plain.double().mean() < 0.65


def test_descriptors_predict_unmeasured_categories_of_a_screen():
    table = pd.DataFrame([(text, t) for text in CHAINS[5:45] for t in (0, 1)], columns=["s", "t"])
    true_values = table["s"].str.count("C") - 4.0 * table["s"].str.count("O") + table["t"]
    is_measured = table.index // 2 % 3 > 0
    means = Campaign(table.assign(y=true_values.where(is_measured)), "y").predict()["y_mean"]
    assert means[~is_measured].corr(true_values) > 0.9


@pytest.mark.parametrize("temperatures", [[20], [20, 40]])
@pytest.mark.parametrize(
    "stems", [("c1ccccc1/C=C/", "c1ccccc1/C=C\\"), ("O[C@H](N)", "O[C@@H](N)")], ids=["EZ", "RS"]
)
def test_stereochemistry_generalizes_across_molecules(stems, temperatures):
    tails = ["C", "CC", "CCC", "CCCC", "CCO", "CCN", "CCCl", "CCF", "CCCO", "CCCN", "CCBr", "CCCCC"]
    rows = [
        (stem + tail, t, value)
        for tail in tails
        for stem, value in zip(stems, (80.0, 20.0), strict=True)
        for t in temperatures
    ]
    table = pd.DataFrame(rows, columns=["smiles", "t", "y"])
    true_values = table.pop("y")
    is_measured = table.index < 20 * len(temperatures)
    table["y"] = (true_values + np.random.default_rng(0).normal(size=len(table))).where(is_measured)
    errors = Campaign(table, "y").predict()["y_mean"] - true_values
    assert errors[~is_measured].abs().max() < 8


def test_all_stereoisomers_have_different_inputs():
    isomers = [f"C[C{a}H](O)[C{b}H](N)CC" for a in ("@", "@@") for b in ("@", "@@")]
    isomers += ["CC(O)C(N)CC", "C[C@H]1CC[C@H](O)CC1", "C[C@H]1CC[C@@H](O)CC1"]
    assert len(create_campaign(isomers).study.data.X.unique(dim=0)) == 7
    assert len(create_campaign(isomers[:4]).ask()) == 1


def test_stereo_marks_add_no_inputs_without_stereoisomers():
    marked, unmarked = (
        create_campaign([*CHAINS[5:12], text]).study.data.X
        for text in ("C/C=C/[C@H](O)N", "CC=CC(O)N")
    )
    assert marked.shape == unmarked.shape
