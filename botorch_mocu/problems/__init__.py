"""Design problems and BoTorch test functions from the MOCU literature."""

from botorch_mocu.problems.cell_cycle import CellCycle
from botorch_mocu.problems.classifier import ClassifierDesign
from botorch_mocu.problems.filtering import FilterDesign
from botorch_mocu.problems.gene_network import GeneNetworkDesign
from botorch_mocu.problems.ginzburg_landau import DopedAlloy, GinzburgLandau
from botorch_mocu.problems.kuramoto import Kuramoto, KuramotoDesign
from botorch_mocu.problems.landau import LandauBoundary, VerticalBoundaryDesign
from botorch_mocu.problems.shape_memory_alloy import ShapeMemoryAlloy, ShapeMemoryAlloyDesign

__all__ = [
    "CellCycle",
    "ClassifierDesign",
    "DopedAlloy",
    "FilterDesign",
    "GeneNetworkDesign",
    "GinzburgLandau",
    "Kuramoto",
    "KuramotoDesign",
    "LandauBoundary",
    "ShapeMemoryAlloy",
    "ShapeMemoryAlloyDesign",
    "VerticalBoundaryDesign",
]
