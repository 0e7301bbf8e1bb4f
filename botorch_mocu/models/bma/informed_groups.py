"""The groups of members that encode prior knowledge."""

from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from botorch_mocu.exceptions import InputError
from botorch_mocu.models.bma.groups import MemberGroup, stack_outputs
from botorch_mocu.models.bma.training_data import split_data_by_output
from botorch_mocu.models.informed.sampling import sample_informed_gps
from botorch_mocu.priors import Formula, Knowledge


def build_informed_groups(
    X: Tensor,
    Y: Tensor,
    Yvar: Tensor | None,
    bounds: Tensor,
    column_index: Mapping[Hashable, int],
    knowledge: Sequence[Knowledge],
    domain: Tensor | None = None,
) -> list[MemberGroup]:
    """Build one group for each alternative formula, each with all the other statements.

    Args:
        X: The `n x d` inputs.
        Y: The `n x m` outcomes, with NaN for missing ones.
        Yvar: Their `n x m` noise variances, or None.
        bounds: The `2 x d` range of the inputs.
        column_index: The column index for each name that a statement may use.
        knowledge: The statements. Group `k` has the `k`th formula of each output.
        domain: Any `k x d` further inputs at which the formulas must be finite.

    Returns:
        The groups: none without `knowledge`, and one if it has no formula.
    """
    if not knowledge:
        return []
    formulas, other_statements = _partition_statements(knowledge, Y.shape[1])
    group_count = max(1, *map(len, formulas))
    groups = []
    for k in range(group_count):
        gps_by_output = []
        log_evidences = []
        for j, data in enumerate(split_data_by_output(X, Y, Yvar)):
            statements = other_statements[j] + formulas[j][k : k + 1]
            gps, log_evidence = sample_informed_gps(*data, bounds, column_index, statements, domain)
            gps_by_output.append(gps)
            log_evidences.append(log_evidence)
        uniform_log_weights = [X.new_zeros(len(gps)).log_softmax(0) for gps in gps_by_output]
        members, log_weights = stack_outputs(gps_by_output, uniform_log_weights)
        name = "knowledge" if group_count == 1 else f"knowledge {k + 1}"
        member_names = [name]
        if len(members) > 1:
            member_names = [f"{name}, draw {i + 1}" for i in range(len(members))]
        groups.append(
            MemberGroup(name, members, member_names, log_weights, torch.stack(log_evidences))
        )
    return groups


def _partition_statements(
    knowledge: Sequence[Knowledge], output_count: int
) -> tuple[list[list[Knowledge]], list[list[Knowledge]]]:
    """Return the formulas of each output, and the other statements of each output."""
    formulas: list[list[Knowledge]] = [[] for _ in range(output_count)]
    other_statements: list[list[Knowledge]] = [[] for _ in range(output_count)]
    for i, statement in enumerate(knowledge):
        if not isinstance(statement, Knowledge):
            raise InputError(f"knowledge[{i}] must be a statement such as Formula or Increasing.")
        target = 0 if statement.target is None and output_count == 1 else statement.target
        if target not in range(output_count):
            raise InputError(
                f"knowledge[{i}] needs a target among the {output_count} outputs, got {target!r}."
            )
        statements_by_output = formulas if isinstance(statement, Formula) else other_statements
        statements_by_output[target].append(statement)  # type: ignore[call-overload]
    return formulas, other_statements
