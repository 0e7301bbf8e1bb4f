"""Public data sets, read from a directory or downloaded from a pinned commit. None is bundled."""

from botorch_mocu.datasets.loaders import Dataset, load
from botorch_mocu.datasets.sources import SOURCES

__all__ = ["SOURCES", "Dataset", "load"]
