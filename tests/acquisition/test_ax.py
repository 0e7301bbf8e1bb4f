import pytest
import torch
from botorch.acquisition.input_constructors import get_acqf_input_constructor
from botorch.models import ModelListGP

from botorch_mocu import LogMOCU, qLogMOCU, qLogMultiObjectiveMOCU
from botorch_mocu.acquisition import mocu
from botorch_mocu.acquisition.options import build_problem
from tests.reference import build_gp, make_toy_data

LEVELS = ["u", "v", "w"]


def test_input_constructor_drops_no_argument():
    model = build_gp(*make_toy_data())
    construct = get_acqf_input_constructor(LogMOCU)
    inputs = construct(model=model, training_data=None, bounds=[(0, 1), (0, 2)], maximize=False)
    assert inputs["bounds"].tolist() == [[0, 0], [1, 2]] and inputs["maximize"] is False
    for name in ("ref_point", "objective_thresholds", "eta"):
        with pytest.raises(TypeError, match=name):
            LogMOCU(**construct(model=model, bounds=[(0, 1), (0, 1)], **{name: torch.zeros(1)}))
    with pytest.raises(ValueError, match="constraints_tuple"):
        construct(model=ModelListGP(model, model), constraints_tuple=(torch.eye(2), torch.ones(2)))


def build_client(
    acqf_class,
    objective,
    evaluate,
    outcome_constraints=(),
    parameter_constraints=(),
    y_type="float",
):
    """Build an Ax client for the parameters `x` and `y`, with 8 completed Sobol trials."""
    ax = pytest.importorskip("ax", reason="Ax is an optional dependency")
    from ax.adapter.registry import Generators
    from ax.generation_strategy.generation_node import GenerationNode
    from ax.generation_strategy.generation_strategy import GenerationStrategy
    from ax.generation_strategy.generator_spec import GeneratorSpec

    client = ax.Client(random_seed=0)
    parameters = [
        ax.RangeParameterConfig("x", (0, 10), "float"),
        ax.ChoiceParameterConfig("y", LEVELS, "str", is_ordered=False)
        if y_type == "str"
        else ax.RangeParameterConfig("y", (0, 10), y_type),
    ]
    client.configure_experiment(
        parameters=parameters, parameter_constraints=list(parameter_constraints)
    )
    client.configure_optimization(
        objective=objective, outcome_constraints=list(outcome_constraints)
    )
    options = {"maxiter_continuous": 5} if y_type == "int" else {"maxiter": 25}
    optimizer_kwargs = {"num_restarts": 3, "raw_samples": 32, "options": options}
    spec = GeneratorSpec(
        Generators.BOTORCH_MODULAR,
        generator_kwargs={"botorch_acqf_class": acqf_class},
        generator_gen_kwargs={"model_gen_options": {"optimizer_kwargs": optimizer_kwargs}},
    )
    node = GenerationNode(name="MOCU", generator_specs=[spec])
    client.set_generation_strategy(GenerationStrategy(nodes=[node]))
    side = 5 if parameter_constraints else 10
    for x, y in (side * torch.quasirandom.SobolEngine(2, True, 0).draw(8)).tolist():
        point = {"x": x, "y": {"float": y, "int": round(y), "str": LEVELS[int(0.3 * y)]}[y_type]}
        client.complete_trial(client.attach_trial(point), evaluate(**point))
    return client


def record_problems(monkeypatch):
    """Return a list to which each new MOCU instance appends its decision problem."""
    problems = []

    def record_problem(*args, **kwargs):
        problems.append(build_problem(*args, **kwargs))
        return problems[-1]

    monkeypatch.setattr(mocu, "build_problem", record_problem)
    return problems


def run_client(acqf_class, objective, evaluate, outcome_constraints=(), num_trials=5):
    client = build_client(acqf_class, objective, evaluate, outcome_constraints)
    picks = []
    for _ in range(num_trials):
        ((index, point),) = client.get_next_trials(1).items()
        client.complete_trial(index, evaluate(**point))
        picks.append((point["x"], point["y"]))
    return torch.tensor(picks)


def test_client_loop_minimizes_under_constraint():
    def evaluate(x, y):
        return {"loss": (x - 8) ** 2 + (y - 3) ** 2, "load": x + 0.1 * y}

    picks = run_client(qLogMOCU, "-loss", evaluate, ["load <= 5.3"])
    assert (picks - torch.tensor([5.0, 2.7])).norm(dim=-1).min() < 1


def test_client_loop_trades_off_two_objectives():
    def evaluate(x, y):
        return {"gain": x - (y - 7) ** 2, "loss": x**2 / 10 + (y - 7) ** 2}

    picks = run_client(qLogMultiObjectiveMOCU, "gain, -loss", evaluate, num_trials=3)
    assert (picks[:, 1] - 7).abs().median() < 1.5


@pytest.mark.filterwarnings("ignore:Unknown solver options")  # BoTorch passes `tol` to SLSQP
def test_loaded_client_keeps_constraints_and_discrete_values(tmp_path, monkeypatch):
    def evaluate(x, y):
        return {"gain": x + 2.0 * y}

    client = build_client(
        qLogMOCU, "gain", evaluate, parameter_constraints=["x + y <= 10.5"], y_type="int"
    )
    client.save_to_json_file(str(tmp_path / "ax.json"))
    problems = record_problems(monkeypatch)
    type(client).load_from_json_file(str(tmp_path / "ax.json")).get_next_trials(1)
    actions = problems[-1].decision.X
    assert actions[:, 1].unique().numel() <= 11
    unit_X = (actions - actions.amin(0)) / (actions.amax(0) - actions.amin(0))
    assert 1.0 < unit_X.sum(-1).max() < 1.051


def test_action_has_one_level_of_an_unordered_choice(monkeypatch):
    def evaluate(x, y):
        return {"gain": {"u": 5.0, "v": 4.8, "w": 0.0}[y] - (x - 6) ** 2 / 10}

    client = build_client(qLogMOCU, "gain", evaluate, y_type="str")
    problems = record_problems(monkeypatch)
    ((_, point),) = client.get_next_trials(1).items()
    assert point["y"] in LEVELS
    assert problems[-1].decision.X[:, 1:].unique(dim=0).flip(0).tolist() == torch.eye(3).tolist()
