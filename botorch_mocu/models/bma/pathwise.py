"""Posterior sample paths of a model average, for BoTorch's pathwise Thompson sampling."""

from typing import Any

import torch
from botorch.sampling.pathwise import PathList, SamplePath, draw_matheron_paths
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from torch import Tensor

from botorch_mocu.exceptions import UnsupportedInputError
from botorch_mocu.models.bma.model import BMAModel


class _MixturePath(SamplePath):
    """Sample paths that each equal the path of one member."""

    def __init__(self, paths: PathList, member_indices: Tensor) -> None:
        """Take each member's paths, and the `sample_shape` indices of the selected members."""
        super().__init__()
        self.paths = paths
        self.member_indices = member_indices

    def forward(self, x: Tensor) -> Tensor:
        """Evaluate the paths at `... x q x d` inputs, giving `... x sample_shape x q` values."""
        values = torch.stack(self.paths(x), dim=-1)
        indices = self.member_indices[..., None, None].expand(*values.shape[:-1], 1)
        return values.gather(-1, indices).squeeze(-1)

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        self.paths.set_ensemble_as_batch(ensemble_as_batch)


@DrawMatheronPaths.register(BMAModel)
def _draw_mixture_paths(model: BMAModel, sample_shape: torch.Size, **samplers: Any) -> SamplePath:
    if model.num_outputs > 1 or model.batch_shape:
        raise UnsupportedInputError(
            "Paths need a BMAModel with one output and no batch dimensions. For several outputs, "
            "use a ModelList of `model.subset_output([j])`."
        )
    paths = [draw_matheron_paths(member, sample_shape, **samplers) for member in model.models]
    member_indices = torch.distributions.Categorical(model.weights).sample(sample_shape)
    return _MixturePath(PathList(paths), member_indices)
