"""The validated settings of a descriptor search."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BeamSettings:
    """The space of formulas, and the random seed."""

    max_descriptors: int
    operators: tuple[str, ...]
    max_complexity: int  # The maximum number of operators in one descriptor.
    seed: int


@dataclass(frozen=True)
class SearchSettings(BeamSettings):
    """The settings of the beam search, plus the budgets and the policy of the whole search."""

    operator_penalty: float  # Added to the log loss for each operator.
    archive_capacity: int  # The number of descriptor sets kept for each size.
    max_layer_size: int  # The maximum number of features in an exhaustively enumerated layer.
    max_evaluations: float
    time_limit: float  # In seconds.
    early_stopping: bool  # Whether to stop within the budget once the cost stops improving.
    use_dqn: bool  # If false, mutations are chosen uniformly at random.
