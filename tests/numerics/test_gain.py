import pytest
import torch

from botorch_mocu.numerics.envelope import UpdateLines, compute_argmax
from botorch_mocu.numerics.gain import LOG_ZERO, compute_log_expected_gain
from tests.reference import compute_gain_by_quadrature, compute_log_gain_of_lines, rand, tensor


def draw_normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def compute_single_member_log_gain(intercept, slope):
    zero = torch.zeros_like(slope[:, :1])
    lines = UpdateLines(intercept[:, None], slope[:, None], zero, zero + 1, zero)
    return compute_log_expected_gain(lines, intercept.argmax(-1))


@pytest.mark.parametrize("num_actions", [2, 7, 300])
@pytest.mark.parametrize("slope_sd", [30.0, 1.0, 1e-2, 1e-4])
def test_single_member_gain_matches_high_precision_reference(num_actions, slope_sd):
    intercept = draw_normal(12, num_actions)
    slope = slope_sd * draw_normal(12, num_actions)
    expected = tensor(
        [compute_log_gain_of_lines(*pair) for pair in zip(intercept, slope, strict=True)]
    )
    torch.testing.assert_close(
        compute_single_member_log_gain(intercept, slope), expected, rtol=1e-11, atol=1e-10
    )


def test_gain_is_exact_when_all_lines_are_on_envelope():
    slope = torch.linspace(-4, 4, 2001, dtype=torch.float64)[None]
    expected = compute_log_gain_of_lines(-(slope[0] ** 2) / 2, slope[0])
    assert compute_single_member_log_gain(-(slope**2) / 2, slope).item() == pytest.approx(
        expected, abs=1e-9
    )


def test_gain_is_exact_for_concurrent_and_duplicate_lines():
    slope = draw_normal(1, 400).repeat(1, 2)
    expected = compute_log_gain_of_lines(0.1 - 0.7 * slope[0], slope[0])
    assert compute_single_member_log_gain(0.1 - 0.7 * slope, slope).item() == pytest.approx(
        expected, abs=1e-9
    )


def test_parallel_lines_have_zero_gain():
    assert (
        compute_single_member_log_gain(draw_normal(3, 5), torch.ones(3, 5, dtype=torch.float64))
        == LOG_ZERO
    ).all()


@pytest.mark.parametrize("num_members,num_actions", [(2, 3), (2, 600), (3, 40), (6, 600), (16, 60)])
@pytest.mark.parametrize(
    "sd_ratio,mean_separation", [(1.5, 0.3), (10.0, 1.0), (100.0, 1.0), (3.0, 12.0)]
)
def test_mixture_gain_matches_quadrature(num_members, num_actions, sd_ratio, mean_separation):
    b = 10
    outcome_sd = sd_ratio ** -rand(b, num_members)
    outcome_sd[:, 0] = 1
    outcome_sd[:, 1] = 1 / sd_ratio
    lines = UpdateLines(
        draw_normal(b, 1, num_actions) + draw_normal(b, num_members, num_actions) / 2,
        draw_normal(b, num_members, num_actions) * outcome_sd[..., None].sqrt() / 2,
        mean_separation * draw_normal(b, num_members),
        outcome_sd,
        draw_normal(b, num_members).log_softmax(-1),
    )
    weights = lines.log_weight.exp()
    incumbent = (weights[:, None] @ lines.intercept)[:, 0].argmax(-1)
    gain = compute_log_expected_gain(lines, incumbent).exp()
    expected = torch.stack(
        [
            compute_gain_by_quadrature(weights[i], *(field[i] for field in lines[:4]), 2001)
            for i in range(b)
        ]
    )
    assert (gain - expected).abs().max() < 1e-3 * expected.max()


@pytest.mark.parametrize("size", [5, 128, 1000, 1023])
def test_blocked_argmax_matches_torch(size):
    values = draw_normal(40, 30, size)
    assert torch.equal(compute_argmax(values), values.argmax(-1))
