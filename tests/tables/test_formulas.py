"""Formula cells are one design only if they state one composition."""

import numpy as np
import pandas as pd
import pytest

from botorch_mocu import Campaign
from botorch_mocu.exceptions import InputError
from botorch_mocu.tables.formulas import is_ambiguous_formula, parse_formula

ALLOYS = [f"Ni{50 - copper}Ti50Cu{copper}" for copper in range(1, 31)]
OXIDES = ["SiO2", "Al2O3", "TiO2", "ZrO2", "CeO2", "MgO"]


def create_campaign(cells, **options):
    table = pd.DataFrame({"material": cells}).assign(y=pd.Series([1.0, 3.0]))
    return Campaign(table, "y", **options)


def count_distinct_inputs(campaign):
    return len(campaign.study.data.encoded_X.unique(dim=0))


@pytest.mark.parametrize(
    "text,equivalent",
    [
        ("Ni50Ti50", "TiNi"),
        ("Ni100", "Ni"),
        ("Si2O4", "SiO2"),
        ("Se80S20", "Se0.8S0.2"),
        ("H4C2", "C2H4"),
        ("Co(NO3)2.6H2O", "CoN2O12H12"),
        ("CuSO4.5H2O", "CuSO9H10"),
        ("CuSO4 5H2O", "CuSO9H10"),
        ("CuSO₄∙5H₂O", "CuSO9H10"),
        ("CaSO4.0.5H2O", "Ca2S2O9H2"),
        ("CaSO4·0.5H2O", "Ca2S2O9H2"),
        ("CaSO4·1/2H2O", "Ca2S2O9H2"),
        ("CaSO4.½H2O", "Ca2S2O9H2"),
        ("K2CO3.1.5H2O", "K2CO4.5H3"),
        ("Al2(SO4)3 . 18 H2O", "Al2S3O30H36"),
        ("Na2CO3 x 10H2O", "Na2CO13H20"),
        ("NaCl.2H2O", "NaClH4O2"),
        ("LiOH.H2O", "LiO2H3"),
        ("CaCl2.8NH3", "CaCl2N8H24"),
        ("K2SO4.Al2(SO4)3.24H2O", "K2Al2S4O40H48"),
        ("Ni0.5Zn0.5SO4.7H2O", "NiZnS2O22H28"),
        ("Li1.2Mn0.6O2", "Li6Mn3O10"),
        ("Fe0.5H2O", "FeH4O2"),
        ("Ba.7Ca.3TiO3", "Ba7Ca3Ti10O30"),
        ("(NiO).5TiO2", "NiTi2O5"),
        ("LiNi1/3Mn1/3Co1/3O2", "Li3NiMnCoO6"),
        ("LiNi⅓Mn⅓Co⅓O₂", "Li3NiMnCoO6"),
        ("Pb(Mg1/3Nb2/3)O3", "Pb3MgNb2O9"),
        ("Na₂/₃MnO₂", "Na2Mn3O6"),
    ],
)
def test_equivalent_formulas_are_equal(text, equivalent):
    assert parse_formula(text) is not None
    assert parse_formula(text) == parse_formula(equivalent)


@pytest.mark.parametrize(
    "text", ["Li1.2H2O", "Fe2.5H2O", "CoO1.5.2H2O", "Al2O3.2SiO2", "TiO2/5Pt", "CuSO4·2½H2O"]
)
def test_ambiguous_formulas_are_rejected(text):
    with pytest.raises(InputError, match="^Row 6, column 'material'.* is an ambiguous formula"):
        create_campaign([*OXIDES, text])


@pytest.mark.parametrize("text", ["Pd/C", "Ni/Al2O3", "CuSO4·xH2O", "4H-SiC", "42CrMo4", "SS304"])
def test_names_are_not_formulas(text):
    assert parse_formula(text) is None and not is_ambiguous_formula(text)


@pytest.mark.parametrize(
    "pair",
    [
        ("Pd1", "Pd2"),
        ("C45", "C60"),
        ("O2", "O3"),
        ("C2H4", "C3H6"),
        ("NO2", "N2O4"),
        ("C6H12O6", "CH3COOH"),
        ("C2H5OH", "CH3OCH3"),
        ("H2O", "D2O"),
    ],
)
def test_equal_ratios_are_distinct_designs_with_distinct_inputs(pair):
    assert count_distinct_inputs(create_campaign([*ALLOYS, *pair])) == 32
    assert count_distinct_inputs(create_campaign(pair, read_as={"material": "formula"})) == 2


@pytest.mark.parametrize("grade", ["Al6061", "In718", "SS304", "AlSi10Mg", "Ti6Al4V"])
def test_grade_is_not_read_as_composition(grade):
    assert create_campaign([*ALLOYS[:5], grade]).read_as == {"material": "category"}
    with pytest.raises(InputError, match=f"^Row 30, column 'material': '{grade}'"):
        create_campaign([*ALLOYS, grade])


def test_grades_are_valid_in_ranges_but_not_as_declared_formulas():
    grades = ["Al6061", "Al7075", "NiTi", "CoCr", "FeAl"]
    ranges = {"material": {"values": grades}}
    campaign = Campaign(pd.DataFrame(columns=["material", "y"]), "y", ranges=ranges)
    assert set(campaign.ask(5)["material"]) == set(grades)
    with pytest.raises(InputError, match="(?s)'Al6061' is not a chemical formula.*'Al7075'"):
        create_campaign(grades, read_as={"material": "formula"})


@pytest.mark.parametrize("names", [["ZSM-5", "SBA-15"], ["P25"], ["carbon"], ["Pd/C"]])
@pytest.mark.parametrize("oxide_count,name_count", [(1, 1), (6, 1), (6, 6), (1, 6)])
def test_category_frequencies_do_not_affect_column_kind(names, oxide_count, name_count):
    table = pd.DataFrame({"support": OXIDES * oxide_count + names * name_count, "y": np.nan})
    campaign = Campaign(table, "y")
    assert campaign.read_as == {"support": "category"}
    assert f"since {names[0]!r}" in campaign.remarks[0]


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize("typo", ["Sio2", "Ax2O3", "Al2O3x", "Ca(OH2"])
def test_typo_is_rejected_at_any_frequency(typo, count):
    with pytest.raises(InputError, match="^Row 36, column 'material'"):
        create_campaign(OXIDES * 6 + [typo] * count)
