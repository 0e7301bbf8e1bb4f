"""GP classification: the EP approximation, label noise, and saving."""

import io
import pickle
import pickletools

import pytest
import torch
from torch.distributions import MultivariateNormal
from torch.nn import ModuleList
from torch.testing import assert_close

from botorch_mocu import GPClassifier
from botorch_mocu.exceptions import InputError
from botorch_mocu.models.classification.fit import fit_classifier
from botorch_mocu.models.sampled.features import FeatureSpec
from tests.reference import make_unit_bounds, rand


@pytest.mark.parametrize("has_label_noise", [False, True])
def test_members_and_weights_match_importance_sampling(has_label_noise):
    X = rand(8, 2)
    test_X = rand(6, 2)
    labels = X.sum(-1) < 1.1
    classifier = fit_classifier(X, labels, FeatureSpec(make_unit_bounds(2)), has_label_noise)
    prior = classifier.ensemble.get_prior()
    points = prior.embed(torch.cat([X, test_X]))
    covariances = prior.compute_covariance(points[None], points[None])[:, 0] + 1e-6 * torch.eye(14)
    evidences = []
    predictions = []
    for mean, covariance, label_noise_rate in zip(
        prior.compute_mean(points), covariances, classifier.label_noise_rate, strict=True
    ):
        latent_samples = MultivariateNormal(mean, covariance).sample((100_000,))
        class_probabilities = torch.special.ndtr(latent_samples)
        label_probabilities = (1 - label_noise_rate) * class_probabilities[:, :8]
        likelihood = label_probabilities.where(labels, 1 - label_probabilities).prod(-1)
        evidences.append(likelihood.mean())
        predictions.append(likelihood @ class_probabilities[:, 8:] / likelihood.sum())
    weights = torch.stack(evidences) / sum(evidences)
    assert_close(classifier.ensemble.log_weights.exp(), weights, rtol=0, atol=0.03)
    expected = weights @ torch.stack(predictions)
    assert_close(classifier.compute_log_probability(test_X).exp(), expected, rtol=0, atol=0.08)


def test_many_labels_separate_negative_region_from_label_noise():
    X = rand(300, 3)
    test_X = rand(500, 3)
    labels = (X[:, 0] < 0.7) & (rand(300) > 0.2)
    classifier = fit_classifier(X, labels, FeatureSpec(make_unit_bounds(3)), has_label_noise=True)
    is_positive = classifier.compute_log_probability(test_X).exp() > 0.5
    assert (is_positive == (test_X[:, 0] < 0.7)).sum() > 475
    label_noise_rate = classifier.ensemble.log_weights.exp() @ classifier.label_noise_rate
    assert float(label_noise_rate) == pytest.approx(0.2, abs=0.1)


def build_classifier(n, column, **options):
    """Fit a classifier to `n` random inputs that are labeled by a threshold on `column`."""
    X = rand(n, 2)
    return GPClassifier(X, X[:, [column]] > 0.5, **options)


def assert_same_predictions(actual, expected):
    """Compare two classifiers, before and after conditioning both on further labels."""
    X = rand(7, 2)
    Y = X[:, :1] > 0.3
    assert_close(actual.probability(X), expected.probability(X), rtol=0, atol=1e-12)
    assert_close(actual.posterior(X).variance, expected.posterior(X).variance)
    assert_close(
        actual.condition_on_observations(X, Y).probability(X),
        expected.condition_on_observations(X, Y).probability(X),
    )


@pytest.mark.parametrize("is_conditioned", [False, True])
@pytest.mark.parametrize("options", [{}, {"lengthscale": 0.4, "steepness": 5.0}])
def test_state_dict_restores_predictions_in_classifier_of_other_labels(options, is_conditioned):
    source = build_classifier(12, 0, **options)
    if is_conditioned:
        source = source.condition_on_observations(rand(3, 2), torch.ones(3, 1))
    buffer = io.BytesIO()
    torch.save(source.state_dict(), buffer)
    buffer.seek(0)
    target = build_classifier(9, 1, bounds=3 * make_unit_bounds(2))
    target.load_state_dict(torch.load(buffer, weights_only=True))
    assert_same_predictions(target, source)


def test_state_dict_of_parent_module_includes_classifier():
    source = build_classifier(12, 0)
    target = build_classifier(9, 1)
    ModuleList([target]).load_state_dict(ModuleList([source]).state_dict())
    assert_same_predictions(target, source)


def test_loading_into_conditioned_classifier_leaves_original_unchanged():
    original = build_classifier(12, 0)
    test_X = rand(5, 2)
    expected = original.probability(test_X)
    conditioned = original.condition_on_observations(rand(3, 2), torch.ones(3, 1))
    conditioned.load_state_dict(build_classifier(9, 1).state_dict())
    assert torch.equal(original.probability(test_X), expected)


def test_empty_or_invalid_state_dict_leaves_classifier_unchanged():
    model = build_classifier(12, 0)
    test_X = rand(5, 2)
    expected = model.probability(test_X)
    model.load_state_dict({})  # As release 0.3.0 saved it.
    state = build_classifier(9, 1).state_dict()
    with pytest.raises(RuntimeError, match="Missing key.*train_Y"):
        model.load_state_dict({key: state[key] for key in state if key != "train_Y"})
    with pytest.raises(RuntimeError, match="Unexpected key.*raw_noise"):
        model.load_state_dict({"raw_noise": torch.ones(1)})
    with pytest.raises(InputError, match="train_X has 9 rows, but train_Y has 4"):
        model.load_state_dict(state | {"train_Y": state["train_Y"][:4]})
    assert torch.equal(model.probability(test_X), expected)


def test_pickle_restores_predictions_and_names_no_internal_module():
    model = build_classifier(12, 0)
    data = pickle.dumps(model)
    strings = {argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)}
    assert {text for text in strings if "botorch_mocu" in text} == {"botorch_mocu.models"}
    assert_same_predictions(pickle.loads(data), model)
