"""Search spaces, their constraints, and the encoding of designs as model inputs."""

from botorch_mocu.space.box_space import BoxSpace
from botorch_mocu.space.constraints import InputConstraints, LinearConstraints, NonlinearConstraints
from botorch_mocu.space.search_space import SearchSpace

__all__ = [
    "BoxSpace",
    "InputConstraints",
    "LinearConstraints",
    "NonlinearConstraints",
    "SearchSpace",
]
