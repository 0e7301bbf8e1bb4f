"""Parsing of chemical formulas."""

import re
import unicodedata
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

Composition = tuple[tuple[int, float], ...]  # Pairs of an atomic number and its atomic fraction.

MAX_LENGTH = 1000  # Longer text is not a substance, and would be slow to parse.
CACHE_SIZE = 2**18  # Each substance is looked up many times; this bounds the memory.
MAX_ALLOTROPE_SIZE = 199  # Si136 is a unit cell; Ni200, SS304 and In718 are grades.
MAX_HYDRATION_NUMBER = 30  # Alums have 24. Larger numbers after a full stop may be decimals.
MAX_DENOMINATOR = 36  # Site occupancies have small denominators; Sn60/40 is a grade.

_AMOUNT_DECIMALS = 6  # Removes the floating-point error from a sum of amounts.

_HYDROGEN = 1
_CARBON = 6
_NONMETALS = frozenset([1, 2, 6, 7, 8, 9, 10, 15, 16, 17, 18, 34, 35, 36, 53, 54])
_METALLOIDS = frozenset([5, 14, 32, 33, 51, 52])
_SYMBOL = re.compile(r"[A-Z][a-z]?")
_NUMBER = r"\d+(?:[./⁄]\d+)?"
_SOLVATE = r"\(?(?:H2O2?|D2O|NH3|HCl|HBr|H2SO4|CH3OH|C2H5OH)\)?(?=$| ?·|\.)"
# Unambiguous substitutes for the middle dot.
_SEPARATOR = re.compile(
    r" ?[·•⋅∙・*×] ?| \. |(?<=\d) \.|\. |\.(?=[A-Z(\[])"
    rf"|(?: ?[x+–−-] ?| |(?<!\d)\.)(?={_NUMBER} ?{_SOLVATE})"
)
_FULL_STOP_SOLVATE = re.compile(rf"(?<![\d.])(\d+)\.(\d+)([./⁄]\d+)?(?= ?{_SOLVATE})")
_FULL_STOP_OXIDES = re.compile(r"O(?:[1-9]\d*)?\.\d\d?[A-Z][a-z]?\d*O(?![a-z])")  # Al2O3.2SiO2
_FRACTION = re.compile(r"(?<![\d.])(\d+)([/⁄∕])(\d+)(?![\d.])")
_SUPPORTED_OXIDE = re.compile(r"[^/]*O\d+/\d+[A-Z][^/]*")  # TiO2/5Pt
_COMPONENT = re.compile(r" ?(\d*\.?\d*) ?(.+)")


class Formula(NamedTuple):
    """A parsed formula. Two cells are one design if and only if their `Formula`s are equal.

    Attributes:
        composition: The atomic fractions, to 9 significant digits.
        atom_count: The size of a molecule or an allotrope, or 0 if the amounts are only ratios.
        structure: The text if it specifies an isomer or an isotope, and otherwise empty.
    """

    composition: Composition
    atom_count: float = 0
    structure: str = ""


class AmbiguousFormulaError(ValueError):
    """A full stop or a slash has two plausible readings."""


@lru_cache(CACHE_SIZE)
def parse_formula(text: str) -> Formula | None:
    """Parse a chemical formula.

    Args:
        text: A compound, an alloy in atomic amounts, a solvate or a mixture.

    Returns:
        The formula, or None if `text` is not one or is ambiguous.
    """
    from pymatgen.core.composition import Composition  # Slow to import.

    if len(text) > MAX_LENGTH:
        return None
    try:
        text = _normalize_formula(text)
        element_amounts = Composition(text, strict=True)
    except ValueError:
        return None
    amounts = Counter[int]()
    for element, amount in element_amounts.items():
        amounts[element.Z] += amount
    total = amounts.total()
    if not amounts or (len(amounts) == 1 and total > MAX_ALLOTROPE_SIZE):
        return None
    fractions = tuple((z, float(f"{amounts[z] / total:.9g}")) for z in sorted(amounts))
    symbols = _SYMBOL.findall(text)
    is_molecule = _has_absolute_amounts(amounts)
    # C2H5OH and CH3OCH3 repeat symbols to specify their structures.
    is_isomer = _CARBON in amounts and amounts.keys() <= _NONMETALS and len(symbols) > len(amounts)
    has_structure = (is_molecule and is_isomer) or "D" in symbols or "T" in symbols
    atom_count = round(total, _AMOUNT_DECIMALS) if is_molecule else 0
    return Formula(fractions, atom_count, text if has_structure else "")


def is_ambiguous_formula(text: str) -> bool:
    """Test whether `text` is rejected because a full stop or a slash has two readings."""
    try:
        _normalize_formula(text[:MAX_LENGTH])
    except ValueError as error:
        return isinstance(error, AmbiguousFormulaError)
    return False


def _has_absolute_amounts(amounts: Counter[int]) -> bool:
    """Test whether scaling `amounts` gives another substance, as from NO2 to N2O4."""
    total = round(amounts.total(), _AMOUNT_DECIMALS)
    is_normalized = total == 1 or (total == 100 and _HYDROGEN not in amounts)
    if is_normalized:
        return False
    if len(amounts) == 1 or amounts.keys() <= _NONMETALS:
        return True
    is_metal_free = amounts.keys() <= _NONMETALS | _METALLOIDS
    return _HYDROGEN in amounts and (_CARBON in amounts or is_metal_free)


def _normalize_formula(text: str) -> str:
    """Rewrite solvates, mixtures and fractions in pymatgen's syntax, or raise `ValueError`."""
    text = re.sub(r"(?<=\d),(?=\d)", ".", unicodedata.normalize("NFKC", text))
    text = _SEPARATOR.sub("·", text)
    text = _FULL_STOP_SOLVATE.sub(_resolve_full_stop, text)
    if _FULL_STOP_OXIDES.search(text) or _SUPPORTED_OXIDE.fullmatch(text):
        raise AmbiguousFormulaError(text)
    text = _FRACTION.sub(_convert_fraction, text)
    # 0.7BaTiO3-0.3CaTiO3 is a mixture, but Ti-6Al-4V is by weight and 4H-SiC is a polytype.
    is_mixture = re.match(r"(?!\d+[CHRT]-\D)[\d.]", text)
    parts = re.split("[·+–−-]" if is_mixture else "[·]", text)
    components = [match for part in parts if (match := _COMPONENT.fullmatch(part))]
    if len(components) < len(parts) or re.search(r"[-@/]|\de|\d \d", "·".join(parts)):
        raise ValueError(text)
    if len(parts) == 1:
        return text
    return "".join(f"({component[2]}){component[1]}" for component in components)


def _resolve_full_stop(match: re.Match[str]) -> str:
    """Split the digits before a solvate into the host's last amount and a coefficient."""
    first, second, rest = match.groups("")
    host = match.string[: match.start()].rpartition("·")[2]
    if not host:  # The number is a decimal coefficient, as in CaSO4·0.5H2O.
        return match[0]
    if first == "0":  # No host ends in an amount of 0, so this full stop is a decimal point.
        return f"{first}.{second}{rest.replace('.', '·')}"
    if rest:
        is_coefficient = rest[0] != "." or second == "0" or second + rest in ("1.5", "2.5")
    else:
        is_coefficient = second[0] != "0" and int(second) <= MAX_HYDRATION_NUMBER
    # An amount of 1 is normally omitted, and a hydrate's host is normally a compound.
    if not is_coefficient or first == "1" or len(_SYMBOL.findall(host)) < 2:
        raise AmbiguousFormulaError(match.string)
    return f"{first}·{second}{rest}"


def _convert_fraction(match: re.Match[str]) -> str:
    """Convert a fractional amount to a decimal one."""
    numerator = int(match[1])
    denominator = int(match[3])
    # CrNi18/8 is a grade, and Unicode normalization turns 2½ into 21⁄2.
    if not 0 < denominator <= MAX_DENOMINATOR or (len(match[1]) > 1 and numerator > denominator):
        raise AmbiguousFormulaError(match.string)
    return repr(numerator / denominator)
