"""The ask-tell interface: suggest experiments from a table of results."""

from botorch_mocu.campaign.campaign import Campaign
from botorch_mocu.campaign.settings import Settings

__all__ = ["Campaign", "Settings"]
