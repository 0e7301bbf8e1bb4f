"""Values and constraints as text, for error messages and the report."""

from typing import Any

from botorch_mocu.campaign.domain import (
    CardinalityConstraint,
    ConditionalConstraint,
    Constraint,
    MembershipConstraint,
)


def format_exact(value: Any) -> str:
    """Format a setting with all its digits, since a rounded one may lie outside its range."""
    if isinstance(value, list | tuple):
        return ", ".join(map(format_exact, value))
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return "" if value is None else str(value)


def describe_conjunction(constraints: tuple[Constraint, ...]) -> str:
    """Write `constraints` as clauses that are joined by "and"."""
    return " and ".join(map(_write_clause, constraints))


def describe_constraint(constraint: Constraint) -> str:
    """Write `constraint` as a sentence."""
    clause = _write_clause(constraint)
    starts_with_column = not isinstance(constraint, CardinalityConstraint | ConditionalConstraint)
    return f"{clause}." if starts_with_column else f"{clause[0].upper()}{clause[1:]}."


def _write_clause(constraint: Constraint) -> str:
    if isinstance(constraint, ConditionalConstraint):
        when, then = map(describe_conjunction, (constraint.when, constraint.then))
        return f"if {when}, then {then}"
    if isinstance(constraint, MembershipConstraint):
        return f"{constraint.column} is {' or '.join(map(format_exact, constraint.values))}"
    limits = {
        "at least": constraint.limits.at_least,
        "at most": constraint.limits.at_most,
        "exactly": constraint.limits.equals,
    }
    condition = " and ".join(
        f"{words} {format_exact(limit)}" for words, limit in limits.items() if limit is not None
    )
    if isinstance(constraint, CardinalityConstraint):
        return f"of {format_exact(constraint.columns)}, {condition} are present"
    terms = []
    for column, coefficient in constraint.coefficients.items():
        factor = "" if abs(coefficient) == 1 else f"{abs(coefficient):g} × "
        terms.append(f"{'−' if coefficient < 0 else '+'} {factor}{column}")
    return f"{' '.join(terms).removeprefix('+ ')} is {condition}"
