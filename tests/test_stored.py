"""Files that release 0.3.0 wrote must open, and reproduce their stored predictions."""

import inspect
import json
import pkgutil
from annotationlib import Format
from pathlib import Path

import pandas as pd
import pytest
import torch

from botorch_mocu import Campaign, LogMOCU, fit_bma
from botorch_mocu.afe import DescriptorRegressor
from botorch_mocu.priors import Formula, Increasing, NoiseLevel

STORED = Path(__file__).parent / "stored"
PREDICTIONS = json.loads((STORED / "predictions-0.3.0.json").read_text())
KNOWLEDGE = {
    "default": [],
    "informed": [
        Formula("a + b * exp(-c * x)", {"a": (0, 5), "b": (0, 6), "c": (0.5, 4)}),
        Increasing("z"),
        NoiseLevel(0.05),
    ],
}


@pytest.mark.parametrize("file_type", ["state_dict", "torch.save"])
@pytest.mark.parametrize("model_type", KNOWLEDGE)
def test_stored_model_reproduces_its_predictions(model_type, file_type):
    stored = json.loads((STORED / f"model-0.3.0-{model_type}.json").read_text())
    state = stored.pop("state")
    expected = {key: torch.tensor(value, dtype=torch.float64) for key, value in stored.items()}
    if file_type == "torch.save":
        model = torch.load(STORED / f"model-0.3.0-{model_type}.pt", weights_only=False)
    else:
        model = fit_bma(
            expected["X"], expected["Y"], feature_names=["x", "z"], knowledge=KNOWLEDGE[model_type]
        )
        model.load_state_dict(
            {
                key: torch.tensor(value, dtype=getattr(torch, dtype))
                for key, (dtype, value) in state.items()
            }
        )
    test_X = expected["at"]
    posterior = model.posterior(test_X)
    torch.testing.assert_close(model.weights, expected["weights"])
    torch.testing.assert_close(posterior.mean, expected["mean"])
    torch.testing.assert_close(posterior.variance, expected["variance"])
    torch.testing.assert_close(LogMOCU(model, test_X)(test_X[:, None]), expected["log_mocu"])


@pytest.mark.parametrize("name", ["campaign-format-3", "campaign-format-3-ranges"])
def test_stored_campaign_agrees_with_its_predictions(name):
    predictions = Campaign.load(STORED / f"{name}.json").predict().reset_index(drop=True)
    # A save holds data and no model. The present model has a deviation term that 0.3.0 lacked.
    stored_mean, stored_sd = PREDICTIONS[name].values()
    errors = (predictions.iloc[:, 0] - stored_mean) / stored_sd
    assert errors.abs().max() < 1


def test_format_3_keeps_its_cells_and_settings():
    campaign = Campaign.load(STORED / "campaign-format-3.json")
    assert campaign.read_as == {"oxide": "formula", "T": "number", "gas": "category"}
    assert campaign.table["rate"][[0, 3, 4]].tolist() == ["<16", "failed", "pending"]
    assert campaign.table["notes"][2] == "cracked"
    assert len(campaign.trust) == 1
    assert (campaign.ask(3)["T"] <= 500).all()


def test_format_3_restores_the_dates_of_a_multiindex():
    index = Campaign.load(STORED / "campaign-format-3-ranges.json").table.index
    assert index.names == ["day", "well"]
    assert index[-1] == (pd.Timestamp("2026-01-02"), "C")
    assert index.levels[0].dtype.kind == "M"


def test_stored_descriptor_model_reproduces_its_predictions():
    expected = PREDICTIONS["descriptors-format-2"]
    model = DescriptorRegressor.load(STORED / "descriptors-format-2.json")
    assert model.predict(pd.DataFrame(expected["X"])) == pytest.approx(expected["y"], rel=1e-12)


@pytest.mark.parametrize("model_type", ["fitted", "classifier"])
def test_other_stored_pickles_reproduce_their_predictions(model_type):
    stored = json.loads((STORED / "model-0.3.0-default.json").read_text())
    test_X = torch.tensor(stored["at"], dtype=torch.float64)
    model = torch.load(STORED / f"model-0.3.0-{model_type}.pt", weights_only=False)
    is_classifier = model_type == "classifier"
    actual = model.probability(test_X) if is_classifier else model.posterior(test_X).mean[:, 0]
    assert actual.tolist() == pytest.approx(PREDICTIONS["pickles"][model_type], rel=1e-7)


def test_released_names_keep_their_parameters():
    for path, parameters in json.loads((STORED / "api-0.3.0.json").read_text()).items():
        member = pkgutil.resolve_name(path)
        if parameters:
            signature = inspect.signature(member, annotation_format=Format.FORWARDREF)
            kept = [name for name in signature.parameters if name in parameters]
            assert kept == parameters, path


def test_stored_campaign_model_evaluates_its_formula_in_raw_units():
    model = torch.load(STORED / "model-0.3.0-campaign.pt", weights_only=False)
    means = model.posterior(torch.tensor([[0.1], [0.55], [1.1]], dtype=torch.float64)).mean
    assert means[:, 0].tolist() == pytest.approx([3.2825058865, 4.3366852520, 11.9337103055])


def test_format_4_keeps_its_cells_and_settings():
    expected = Campaign.load(STORED / "campaign-format-3.json")
    campaign = Campaign.load(STORED / "campaign-format-4.json")
    pd.testing.assert_frame_equal(campaign.table, expected.table)
    pd.testing.assert_frame_equal(campaign.ask(3), expected.ask(3))
