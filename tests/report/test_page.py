"""The HTML report, and the rounding of its numbers."""

import numpy as np
import pytest

from botorch_mocu import Campaign
from botorch_mocu.campaign.selection import selector
from botorch_mocu.report.formatting import format_to_sd
from botorch_mocu.report.page import render_report
from tests.campaign.tables import make_lab_table


@pytest.mark.parametrize(
    "value,sd,text",
    [(97.8312, 4.2, "98"), (97.8312, 0.21, "97.83"), (12345.6, 420, "12300"), (-0.004, 0.5, "0.0")]
    + [(3.14159e-9, 5e-11, "3.14e-09"), (2.5, 0, "2.5")],
)
def test_rounding_follows_the_uncertainty(value, sd, text):
    assert format_to_sd(value, sd) == text


def test_report_opens_with_the_answer_and_selects_one_batch(monkeypatch):
    calls = []
    select_batch = selector.select_batch

    def record_call(*args, **kwargs):
        calls.append(1)
        return select_batch(*args, **kwargs)

    monkeypatch.setattr(selector, "select_batch", record_call)
    frame = make_lab_table(measured_count=20).astype({"K": object})
    frame.loc[30, "K"] = "failed"
    page = render_report(Campaign(frame, "K", constraints=[{"sum": {"x": 2}, "at_most": 1.9}]))
    headings = ["Make", "How sure?", "Go on?", "Yes: with each", "<h2>Run next", "Progress"]
    headings += ["Which features matter", "Failed runs", "2 × x is at most 1.9"]
    offsets = [page.index(heading, page.index("<body>")) for heading in headings]
    assert offsets == sorted(offsets) and calls == [1] and "K_5%" not in page


def test_pure_noise_is_reported_as_unpredictable():
    frame = make_lab_table(measured_count=25)
    frame["K"] = frame["K"].where(
        frame["K"].isna(), np.random.default_rng(0).normal(size=len(frame))
    )
    page = render_report(Campaign(frame, "K"))
    assert "Not yet: with each result" in page and "knows too little" in page
