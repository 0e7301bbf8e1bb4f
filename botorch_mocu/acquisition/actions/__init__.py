"""The final decision: the actions, their utility, and the regret of the best one."""

from botorch_mocu.acquisition.actions.action_set import ActionSet
from botorch_mocu.acquisition.actions.decision import (
    Decision,
    build_decision,
    use_experiments_as_actions,
)
from botorch_mocu.acquisition.actions.joint_sampling import draw_joint_samples
from botorch_mocu.acquisition.actions.objectives import (
    MAX_OBJECTIVES,
    IntervalIndicator,
    NegativeDistance,
    ObjectiveSpec,
    ObjectiveTransform,
    TradeOffForm,
)
from botorch_mocu.acquisition.actions.regret import HiddenDeviations

__all__ = [
    "MAX_OBJECTIVES",
    "ActionSet",
    "Decision",
    "HiddenDeviations",
    "IntervalIndicator",
    "NegativeDistance",
    "ObjectiveSpec",
    "ObjectiveTransform",
    "TradeOffForm",
    "build_decision",
    "draw_joint_samples",
    "use_experiments_as_actions",
]
