import pytest
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim.utils import sample_all_priors
from gpytorch.kernels import RBFKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ConstantMean
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.priors import Prior

from botorch_mocu.priors import Expectation, Range, mkdip
from tests.reference import make_toy_data, tensor


def build_gp(X, Y, lower_bound):
    return SingleTaskGP(
        X,
        Y,
        covar_module=RBFKernel(
            2, lengthscale_prior=mkdip("log-normal", [Range(lower_bound, 1.1 * lower_bound)]).prior
        ),
        likelihood=GaussianLikelihood(
            mkdip("gamma", [Range(0.1 * lower_bound, 0.12 * lower_bound)]).prior
        ),
        mean_module=ConstantMean(mkdip("normal", [Range(lower_bound, lower_bound + 0.1)]).prior),
    )


def test_priors_support_sampling_fitting_and_state_dict():
    X, Y = make_toy_data()
    gp = build_gp(X, Y, 0.4)
    reloaded = build_gp(X, Y, 2.0)
    sample_all_priors(gp)
    assert 0.35 < gp.covar_module.lengthscale[0, 0] != gp.covar_module.lengthscale[0, 1]
    fit_gpytorch_mll(ExactMarginalLogLikelihood(gp.likelihood, gp))
    assert (gp.covar_module.lengthscale - 0.42).abs().max() < 0.03
    assert 0.04 < gp.likelihood.noise < 0.05 and 0.4 < gp.mean_module.constant < 0.5
    reloaded.load_state_dict(gp.state_dict())
    for expected, actual in zip(gp.named_priors(), reloaded.named_priors(), strict=True):
        assert expected[2].log_prob(tensor(0.3)) == actual[2].log_prob(tensor(0.3))


@pytest.mark.parametrize(
    "family,options",
    [
        ("normal", {"dim": 2, "constraints": [Range(0, 1, of=0), Range(0, 1, of=1)]}),
        ("beta", {"constraints": [Expectation(0, equals=0.3)]}),
        ("dirichlet", {"dim": 3}),
        (
            "normal-wishart",
            {"dim": 2, "data": torch.eye(4)[:, :2], "prior_share": 1.0, "beta": 0.9},
        ),
    ],
)
def test_priors_follow_dtype_and_device(family, options):
    prior = mkdip(family, **options).prior
    assert isinstance(prior, Prior)
    sample = prior.float().sample((4,))
    assert sample.dtype == torch.float32 and prior.log_prob(sample).shape == (4,)
    assert prior.double().sample().dtype == torch.float64
    assert all(value.is_meta for value in prior.to("meta").state_dict().values())
