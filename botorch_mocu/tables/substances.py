"""Columns of substances: chemical formulas, or molecules as SMILES."""

import re
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from botorch_mocu.tables import metadata, numbers
from botorch_mocu.tables.cells import CellReader
from botorch_mocu.tables.columns import SAMPLE_SIZE, Column
from botorch_mocu.tables.formulas import (
    CACHE_SIZE,
    MAX_LENGTH,
    Composition,
    Formula,
    is_ambiguous_formula,
    parse_formula,
)
from botorch_mocu.tables.names import split_words

ColumnKind = Literal["formula", "smiles", "category"]
COLUMN_KINDS = get_args(ColumnKind)

_MAX_CATEGORY_LEVELS = 24  # With more of them, a fallback to one-hot encoding loses too much.
_MIN_STRUCTURE_FRACTION = 0.25  # Short labels also parse as SMILES, but show no structure.
_MAX_LABEL_LENGTH = 3  # Labels such as CO and NBS parse as SMILES by coincidence.
_MAX_EMPTY_FRACTION = 0.2  # A sparser column holds remarks, or results such as a phase.
_MAX_SYNONYM_EXAMPLES = 3  # Keeps the remark to one line.

_NOUNS = {"formula": "a chemical formula", "smiles": "a SMILES string"}
# On a bottle these are not argon, tennessine, actinium, praseodymium, isotopes or long formulas.
_SHORTHAND = re.compile("Ar|Ts|OAc|AcO|OPr|PrOH|[DT](?![a-z])|^[A-Z]{4,}$")
_ORGANIC_GROUP = re.compile("Me|Et|Bu|Ph|Cy|Bn|Bz|Tf|Ms|Cp|Py")
_FORMULA_SYNTAX = re.compile(r"(?=.*\d)(?=.*[a-z])(?:[A-Z][a-z]?|[\d.() ])+")
# Codes such as Pd2, C45 and P25, but not the elements' molecules or the amounts 1 and 100.
_ELEMENT_CODE = re.compile(r"(?!(?:[HNOFI]2|Cl2|Br2|O3|P4|S8)$)([A-Z][a-z]?)\1? ?(?!1$|100$)\d+")
# Alloy designations whose numbers are percentages by weight: Ti6Al4V, AlSi10Mg and CuZn37.
_WEIGHT_DESIGNATION = re.compile(
    r"Ti\dAl(?:[\d.]+(?:V|Nb|Sn|Zr|Mo|Fe|Cr))+"
    r"|(?:Al|Cu|Ni|Mg|Zn)(?:Si|Mg|Zn|Sn|Cu|Al|Ni|Cr)(?:[5-9]|[1-4]\d)"
    r"(?:Si|Mg|Zn|Sn|Cu|Al|Ni|Mn|Fe|Pb|[\d.])*"
)
_SMILES_ATOM = re.compile(
    r"\[\d*(?:[A-Z][a-z]?|se|as|[bcnops])[@H\d+:-]*\]|Br|Cl|[BCNOPSFIbcnops*]"
)
_SMILES_BONDS = re.compile(r"[-=#$:/\\().%\d]*")
# Only a molecule has chains, multiple bonds, rings, branches and charged atoms in brackets.
_SMILES_STRUCTURE = re.compile(r"CC|[=#@]|c.*\d|C\d.*C.*\d|C\(|\[\w+[+-]\d?\]")


def is_no_substance(text: str) -> bool:
    """Test whether `text` denotes the absence of a substance, as in a control without additive."""
    return text.casefold() in ("none", "-", "–", "—", "")


def parse_composition(text: str) -> Composition | None:
    """Parse the atomic fractions of a formula, or return None if `text` is not one."""
    formula = parse_formula(text)
    return formula.composition if formula else None


@lru_cache(CACHE_SIZE)
def parse_smiles(text: str) -> tuple[str, bytes] | None:
    """Parse `text` to its canonical SMILES and RDKit's binary molecule, or None if invalid."""
    from rdkit import Chem, rdBase

    if len(text) > MAX_LENGTH or " " in text:  # RDKit reads whatever follows a space as a name.
        return None
    with rdBase.BlockLogs():
        molecule = Chem.MolFromSmiles(text)
    return (Chem.MolToSmiles(molecule), molecule.ToBinary()) if molecule else None


def compute_substance_key(kind: ColumnKind, text: str) -> Any:
    """Compute a key that is equal for all notations of one substance.

    Returns:
        A `Formula` or a canonical SMILES string, which is empty for no substance; or None if
        `text` is invalid.
    """
    if is_no_substance(text):
        return Formula(()) if kind == "formula" else ""
    if text in numbers.MISSING_TEXTS:  # NaN would parse as a nitride.
        return None
    if kind == "formula":
        return parse_formula(text)
    molecule = parse_smiles(text)
    return molecule[0] if molecule else None


def _is_name(text: str) -> bool:
    """Test whether `text` is probably shorthand, a code or a grade, even if it parses."""
    is_code = _ELEMENT_CODE.fullmatch(text) or _WEIGHT_DESIGNATION.fullmatch(text)
    return bool(is_code or _SHORTHAND.search(text))


def _is_malformed(kind: ColumnKind, text: str, valid_texts: list[str]) -> bool:
    """Test whether an unparsable `text` is a mistyped substance, as opposed to a name."""
    if text in numbers.MISSING_TEXTS or text.count("(") != text.count(")"):
        return True
    if kind == "smiles":
        return bool(_SMILES_BONDS.fullmatch(_SMILES_ATOM.sub("", text)))
    if is_ambiguous_formula(text) or text.casefold() in map(str.casefold, valid_texts):
        return True
    if parse_formula(re.sub(r"(?<=\d)[a-z]", "", text, count=1)):  # It has one stray letter.
        return True
    return bool(_FORMULA_SYNTAX.fullmatch(text) and not _ORGANIC_GROUP.search(text))


def _may_be_smiles(text: str) -> bool:
    """Test the SMILES syntax of `text`, without RDKit, which may not be installed."""
    bonds, atom_count = _SMILES_ATOM.subn("", text[:MAX_LENGTH])
    ring_closures = Counter(re.findall(r"%\d\d|\d", bonds))
    is_aromatic = any(atom.islower() for atom in _SMILES_ATOM.findall(text[:MAX_LENGTH]))
    has_open_ring = any(count % 2 for count in ring_closures.values())
    has_valid_rings = not has_open_ring and (bool(ring_closures) or not is_aromatic)
    return bool(atom_count and _SMILES_BONDS.fullmatch(bonds) and has_valid_rings)


def infer_column_kind(name: Hashable, column: Column) -> ColumnKind:
    """Infer the kind of the majority of a text column's distinct cells.

    Labels such as CO, B, NBS and P1S2 give a category, although they parse as substances.

    Args:
        name: The column's header.
        column: Its cells.
    """
    if column.has_numeric_dtype or column.has_categorical_dtype:
        return "category"
    distinct_texts = set(column.text) - numbers.MISSING_TEXTS
    texts = sorted(text for text in distinct_texts if not is_no_substance(text))
    sample = pd.Series(texts[:: 1 + len(texts) // SAMPLE_SIZE], dtype=object).str.normalize("NFKC")
    header_words = set(split_words(name))

    has_smiles_header = "smiles" in header_words
    smiles = [text for text in sample if _may_be_smiles(text)]
    structure_count = sum(bool(_SMILES_STRUCTURE.search(text)) for text in smiles)
    has_structures = structure_count > _MIN_STRUCTURE_FRACTION * len(sample)
    if 2 * len(smiles) > len(sample) and (has_smiles_header or has_structures):
        has_chain = any(re.search(r"CCC|CCO|[^A-Z]", text) for text in smiles)
        return "smiles" if has_chain or has_smiles_header else "category"
    if has_smiles_header and any(len(text) > _MAX_LABEL_LENGTH for text in smiles):
        return "smiles"

    capitalized = [text for text in sample if re.match(r"[\d. ]*[(\[{]*[A-Z]", text)]
    if 2 * len(capitalized) <= len(sample):
        return "category"
    formulas = [text for text in capitalized if parse_composition(text) and not _is_name(text)]
    compounds = [text for text in formulas if len(parse_composition(text) or ()) > 1]
    is_unambiguous = header_words & {"formula", "composition"} or any(
        re.search("[a-z.]", text) for text in compounds
    )
    if 2 * len(formulas) > len(sample) and compounds and is_unambiguous:
        return "formula"
    return "category"


def find_substance_features(
    reader: CellReader, kinds: Mapping[Hashable, ColumnKind], numeric_columns: Iterable[Hashable]
) -> list[Hashable]:
    """Find the columns of substances that describe the designs, as opposed to labelling them.

    Args:
        reader: The table's cells.
        kinds: The kind of each text column.
        numeric_columns: Names that may be element symbols, which make a formula redundant.
    """
    headers = [str(name).casefold() for name in numeric_columns]
    headers += [re.sub(r"^x[\W_]*", "", header) for header in headers]
    header_symbols = {re.sub(r"[\W_].*", "", header).capitalize() for header in headers}
    features = []
    for name, kind in kinds.items():
        if kind == "category" or metadata.is_notes_header(name):
            continue
        texts = pd.unique(reader[name].text)
        symbols = {
            symbol for text in texts[:SAMPLE_SIZE] for symbol in re.findall("[A-Z][a-z]?", text)
        }
        covered_count = len(symbols & header_symbols)
        is_redundant = kind == "formula" and 2 * covered_count >= max(len(symbols), 2)
        if is_redundant or len(texts) < 2:
            continue
        if reader[name].is_in([""]).mean() < _MAX_EMPTY_FRACTION:
            features.append(name)
    return features


def validate_substances(
    reader: CellReader, name: Hashable, cells: pd.Categorical, kind: ColumnKind, is_declared: bool
) -> tuple[ColumnKind, list[str]]:
    """Validate a text feature, and decide its final kind from its distinct cells.

    Args:
        reader: The table's cells, and the collector of errors.
        name: The column.
        cells: The result of `reader.read_levels(name)`.
        kind: Its declared or inferred kind.
        is_declared: Whether `read_as` declares `kind`. If not, a column with few distinct cells
            becomes a category if one of them is a name, as Et3N is among carbonates.

    Returns:
        The kind to use, and remarks for the user.
    """
    if kind == "category":
        return kind, []
    texts = cells.categories.tolist()
    category_advice = f"read it as a category with --read-as {f'{name}=category'!r} (read_as=)"
    if kind == "smiles" and find_spec("rdkit") is None:
        message = f"Column {name!r} holds SMILES, which need RDKit: pip install rdkit"
        if not is_declared and len(texts) <= metadata.MIN_UNIQUE_FRACTION * len(cells):
            from botorch_mocu.exceptions import InputWarning  # Loads PyTorch.

            warnings.warn(f"{message}. Until then it is a plain category.", InputWarning, 2)
        else:
            reader.errors.append(f"{message}. Or {category_advice}.")
        return "category", []
    keys = [compute_substance_key(kind, text) for text in texts]
    is_invalid = np.array([key is None for key in keys], bool)
    if not is_declared and len(texts) <= _MAX_CATEGORY_LEVELS:
        valid_texts = cells.categories[~is_invalid].tolist()
        is_name = np.array([kind == "formula" and _is_name(text) for text in texts], bool)
        for index in np.flatnonzero(is_invalid & ~is_name):
            is_name[index] = not _is_malformed(kind, texts[index], valid_texts)
        if is_name.any() and not (is_invalid & ~is_name).any():
            index = is_name[cells.codes].argmax()
            location = reader.table.format_row(reader.table.frame.index[[index]].tolist()[0])
            reason = f"{cells[index]!r} ({location}) is not {_NOUNS[kind]}"
            return "category", [f"{name!r} is a category, since {reason}."]
        is_invalid &= ~is_name
    if kind == "formula":
        is_ambiguous = [
            key is None and is_ambiguous_formula(text)
            for key, text in zip(keys, texts, strict=True)
        ]
        problem = "is an ambiguous formula. Join components with '·', and write decimal amounts."
        reader.record_cell_errors(name, np.array(is_ambiguous, bool)[cells.codes], problem)
        is_by_weight = [not is_declared and _WEIGHT_DESIGNATION.fullmatch(text) for text in texts]
        problem = f"names an alloy by weight. Write every atomic amount, or {category_advice}."
        reader.record_cell_errors(name, np.array(is_by_weight, bool)[cells.codes], problem)
    problem = f"is not {_NOUNS[kind]}. Correct it, or {category_advice}."
    reader.record_cell_errors(name, is_invalid[cells.codes], problem)
    return kind, _describe_synonyms(name, keys, texts)


def _describe_synonyms(name: Hashable, keys: Sequence[Any], texts: Sequence[str]) -> list[str]:
    """Describe the `texts` that have equal `keys` in one remark, if there are any."""
    first_texts: dict[Any, str] = {}
    synonyms = []
    for key, text in zip(keys, texts, strict=True):
        if first_texts.setdefault(key, text) != text:
            synonyms.append(f"{first_texts[key]} is {text}")
    if not synonyms:
        return []
    examples = ", ".join(synonyms[:_MAX_SYNONYM_EXAMPLES])
    if len(synonyms) > _MAX_SYNONYM_EXAMPLES:
        examples += f", and {len(synonyms) - _MAX_SYNONYM_EXAMPLES:,} more"
    return [f"In {name!r}, {examples}."]
