"""Mean objective cost of uncertainty (MOCU) for any parametric model. Costs are minimised.

In this package a *model* is a vector of `p` uncertain parameters, and a posterior is a set of
weighted models (particles). Shapes use `K` models, `A` actions, `D` independent decisions,
`E` experiments of dimension `d`, and `O` outcomes.
"""

from botorch_mocu.decision.belief import Belief, Index
from botorch_mocu.decision.functional import (
    expected_remaining_mocu,
    mocu,
    multi_objective_mocu,
    robust_action,
    scalarize,
)
from botorch_mocu.decision.loop import Curves, run_design, simulate
from botorch_mocu.decision.measures import Soft, Weighted
from botorch_mocu.decision.planning import planned_mocu
from botorch_mocu.decision.policies import POLICIES, choose_batch, choose_experiment
from botorch_mocu.decision.problem import DesignProblem
from botorch_mocu.decision.readout import Readout
from botorch_mocu.decision.sampled import SampledBelief

__all__ = [
    "POLICIES",
    "Belief",
    "Curves",
    "DesignProblem",
    "Index",
    "Readout",
    "SampledBelief",
    "Soft",
    "Weighted",
    "choose_batch",
    "choose_experiment",
    "expected_remaining_mocu",
    "mocu",
    "multi_objective_mocu",
    "planned_mocu",
    "robust_action",
    "run_design",
    "scalarize",
    "simulate",
]
