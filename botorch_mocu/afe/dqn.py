"""The deep Q-network that ranks the mutations of formulas, and the encoding of its inputs.

`scripts/train_dqn.py` writes its weights to `dqn.npz`. Any change to the encoding, including its
scaling constants, requires retraining.
"""

import math
from functools import cache
from importlib.resources import files

import numpy as np
import torch
from torch import Tensor, nn

from botorch_mocu.afe.mutations import BINARY_TEMPLATES, UNARY_TEMPLATES, MutationType, Node
from botorch_mocu.afe.operators import OPERATORS
from botorch_mocu.afe.screening import ResidualScreen, standardize_rows

# The hidden layers are small because the network scores every mutation at every step.
HIDDEN_SIZES = (96, 48)
# Three Legendre polynomials, alone and multiplied by the current fit.
PROBE_COUNT = 6
# The probe correlations, followed by four summary statistics.
STATISTIC_COUNT = PROBE_COUNT + 4
# The first summary statistic measures how strongly a feature is associated with the residual.
ASSOCIATION_INDEX = PROBE_COUNT
# The cost gap to the best formula, the loss, and the numbers of rows, constants, terms and nodes.
FORMULA_INPUT_COUNT = 6
# Keeps the correlation of a probe that lies in the span of the current descriptors near 0.
PROBE_NORM_EPSILON = 1e-6
# Clips the log ratio of a feature's extreme values, which is infinite if one of them is 0.
MAX_LOG_RANGE = 6
# Scales the log loss to order 1.
LOG_LOSS_DIVISOR = 5
# Centers the log row count on a typical table of about 55 rows.
LOG_ROW_COUNT_OFFSET = 4
# Scales the node count to order 1.
NODE_COUNT_DIVISOR = 8

# `None` is the type of a column, and of the parent of a root.
NODE_TYPES = [*OPERATORS, None]
ACTION_INPUT_COUNT = len(MutationType) + len(UNARY_TEMPLATES) + len(BINARY_TEMPLATES)
# The types of the node and of its parent, its statistics, and its depth.
NODE_INPUT_COUNT = 2 * len(NODE_TYPES) + STATISTIC_COUNT + 1
# The column's statistics, and whether the formula already uses it.
COLUMN_INPUT_COUNT = STATISTIC_COUNT + 1
STATE_SIZE = FORMULA_INPUT_COUNT + ACTION_INPUT_COUNT + NODE_INPUT_COUNT + COLUMN_INPUT_COUNT


def create_network() -> nn.Module:
    """Create an untrained network that maps `A x STATE_SIZE` states to `A x 1` Q-values."""
    first_size, second_size = HIDDEN_SIZES
    return nn.Sequential(
        nn.Linear(STATE_SIZE, first_size),
        nn.ReLU(),
        nn.Linear(first_size, second_size),
        nn.ReLU(),
        nn.Linear(second_size, 1),
    ).float()


@cache
def load_network() -> nn.Module:
    """Load the trained network, leaving the global random state unchanged."""
    with torch.random.fork_rng([]), (files(__package__) / "dqn.npz").open("rb") as file:
        network = create_network()
        arrays = np.load(file, allow_pickle=False)
        network.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    return network.requires_grad_(False)


def compute_residual_statistics(values: Tensor, screen: ResidualScreen, fitted: Tensor) -> Tensor:
    """Summarize how the residual of a formula depends on each feature.

    The probes are the Legendre polynomials of degree 1 to 3 of a feature's ranks, alone and
    multiplied by `fitted`. Ranks make the statistics comparable between data sets.

    Args:
        values: The `N x n` feature values.
        screen: The formula's least-squares problem.
        fitted: The `n` scaled values of the formula's first descriptor.

    Returns:
        `N x STATISTIC_COUNT` values: the partial correlations of the probes with the residual,
        their overall strength, and the feature's sign, log range and correlation with `fitted`.
    """
    n = values.shape[1]
    z = torch.searchsorted(values.sort().values, values.contiguous()).to(values) * (2 / n) - 1
    polynomials = torch.stack([z, 1.5 * z**2 - 0.5, 2.5 * z**3 - 1.5 * z], dim=1)
    probes = torch.cat([polynomials, polynomials * fitted], dim=1).flatten(0, 1)
    probes = screen.orthogonalize(probes)
    correlations = probes @ screen.residual / (probes.norm(dim=-1) + PROBE_NORM_EPSILON)
    correlations = correlations.view(-1, PROBE_COUNT)
    minima, maxima = values.aminmax(dim=-1)
    association = (n * correlations.square().view(-1, 2, 3).sum(-1).amax(-1)).log1p() / 3
    sign = (minima > 0).to(minima) - (maxima < 0).to(minima)
    log_range = (minima.abs() / maxima.abs()).log().abs().clamp_max(MAX_LOG_RANGE) / 3
    fit_correlation = standardize_rows(values) @ standardize_rows(fitted)
    summaries = torch.stack([association, sign, log_range, fit_correlation], dim=-1)
    return torch.cat([2 * correlations, summaries], dim=-1).nan_to_num().float()


def encode_states(
    mutations: Tensor,
    nodes: list[Node],
    node_statistics: Tensor,
    column_statistics: Tensor,
    is_column_used: Tensor,
    *,
    loss: float,
    row_count: int,
    constant_count: int,
    descriptor_count: int,
) -> Tensor:
    """Encode each mutation of one formula as an input of the network.

    Args:
        mutations: `A x 4` rows with the fields of `Mutation`.
        nodes: The formula's `S` nodes, from `list_nodes`.
        node_statistics: The `S x STATISTIC_COUNT` residual statistics of the nodes.
        column_statistics: The `d x STATISTIC_COUNT` residual statistics of the columns.
        is_column_used: `d` floats: 1 for a column that the formula uses, otherwise 0.
        loss: The formula's positive relative loss.
        row_count: The number of training rows.
        constant_count: The formula's number of fitted constants.
        descriptor_count: The formula's number of descriptors.

    Returns:
        `A x STATE_SIZE` states. Input 0 is left for `set_cost_gap`.
    """
    mutation_types, template_indices, node_indices, column_indices = mutations.T
    formula_inputs = torch.tensor(
        [
            0,
            math.log(loss) / LOG_LOSS_DIVISOR,
            math.log(row_count) - LOG_ROW_COUNT_OFFSET,
            constant_count / 3,
            descriptor_count / 2,
            len(nodes) / NODE_COUNT_DIVISOR,
        ],
        dtype=torch.float32,
    ).expand(len(mutations), -1)

    is_binary = mutation_types == MutationType.COMBINE
    template_slots = template_indices + len(MutationType) + len(UNARY_TEMPLATES) * is_binary
    action_inputs = torch.zeros(len(mutations), ACTION_INPUT_COUNT, dtype=torch.float32)
    action_inputs.scatter_(1, torch.stack([mutation_types, template_slots], dim=-1), 1.0)

    node_types = {path: None if isinstance(tree, int) else tree[0] for path, tree in nodes}
    type_indices = [
        [NODE_TYPES.index(node_types[path]), NODE_TYPES.index(node_types.get(path[:-1]))]
        for path, _ in nodes
    ]
    type_codes = nn.functional.one_hot(
        torch.tensor(type_indices, dtype=torch.long).view(-1, 2), len(NODE_TYPES)
    )
    depths = torch.tensor([len(path) / 3 for path, _ in nodes]).view(-1, 1)
    node_inputs = torch.cat([type_codes.flatten(1), node_statistics, depths], dim=-1).float()
    column_inputs = torch.cat([column_statistics, is_column_used.unsqueeze(-1)], dim=-1)

    # Index -1 selects an appended row of zeros, for mutations without a node or without a column.
    node_inputs = torch.cat([node_inputs, node_inputs.new_zeros(1, NODE_INPUT_COUNT)])
    column_inputs = torch.cat([column_inputs, column_inputs.new_zeros(1, COLUMN_INPUT_COUNT)])
    node_indices = node_indices.where(mutation_types != MutationType.ADD_TERM, -1)
    return torch.cat(
        [formula_inputs, action_inputs, node_inputs[node_indices], column_inputs[column_indices]], 1
    )


def set_cost_gap(states: Tensor, cost_gap: float) -> None:
    """Write a formula's excess cost over the best formula into its `A x STATE_SIZE` states."""
    states[:, 0] = math.log1p(max(0, cost_gap)) / 2
