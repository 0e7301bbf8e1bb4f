"""The description of the input columns, and the kernel layout that follows from it."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softshrink

from botorch_mocu.models.gp.transforms import compute_center_and_span
from botorch_mocu.models.sampled.kernel import CategoricalFeature, FeatureLayout

if TYPE_CHECKING:  # Importing it loads pandas.
    from botorch_mocu.space.encoding import Encoding

WARPING_RATE_PER_SKEW = 8.0  # Larger rates spread crowded values more, and compress the others.
MIN_SKEW = 0.05  # A column whose mean is within this fraction of its midpoint is not warped.
ORDERING_DECIMALS = 6  # Rounding error must not change the order of the features.
MAX_CODE_RANGE = 500  # Each code costs a basis function, so wider ranges keep the observed ones.


class FeatureSpec(NamedTuple):
    """The types and prior relevances of `d` input columns.

    Attributes:
        bounds: The `2 x d` bounds.
        categories: The columns of each categorical feature: several that are one-hot or that embed
            its levels, or one with codes.
        means: The `d` means of the candidates, if available. A column whose values concentrate at
            one end is stretched there.
        relevance_weights: The `d` relative prior relevances. By default they are equal.
        source_columns: The columns that hold predictions of source tasks (transfer learning), in
            standard deviations of the source outcomes.
        descriptor_parents: For each column that describes the levels of a categorical feature, the
            first one-hot column of that feature. The hyperprior treats them as one feature.
        shift_columns: The columns of features, such as the fidelity or the day, whose effect is
            expected to be mostly an additive shift.
    """

    bounds: Tensor
    categories: Sequence[list[int]] = ()
    means: Tensor | None = None
    relevance_weights: Tensor | None = None
    source_columns: Sequence[int] = ()
    descriptor_parents: dict[int, int] | None = None
    shift_columns: Sequence[int] = ()

    @classmethod
    def from_encoding(cls, encoding: Encoding, X: Tensor) -> FeatureSpec:
        """Describe the `n x d` candidates `X`, whose leading columns come from `encoding`."""
        bounds = torch.stack(X.aminmax(dim=0))
        one_hot_columns = [column for block in encoding.blocks for column in block]
        bounds[:, one_hot_columns] = X.new_tensor([[0.0], [1.0]])
        secondary_columns = {column for block in encoding.blocks for column in block[1:]}
        secondary_columns |= set(encoding.parent_inputs)
        names = encoding.input_features
        counts = Counter(name for i, name in enumerate(names) if i not in secondary_columns)
        # The many descriptors of a substance must not outweigh a single numeric feature.
        weights = [counts[name] ** -0.5 for name in names] + [1.0] * (X.shape[1] - len(names))
        return cls(
            bounds=bounds,
            categories=encoding.blocks,
            means=X.mean(0),
            relevance_weights=X.new_tensor(weights),
            descriptor_parents=encoding.parent_inputs,
        )


class RawInputFeaturizer:
    """A `FeatureLayout` that takes inputs in raw units."""

    def __init__(self, layout: FeatureLayout, bounds: Tensor) -> None:
        self._layout = layout
        self._center, self._span = compute_center_and_span(bounds)

    def __call__(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """Map `... x d` inputs to `... x c` coordinates and `... x F` basis functions."""
        return self._layout.forward((X - self._center) / self._span)


def build_layout(X: Tensor, y: Tensor, features: FeatureSpec) -> FeatureLayout:
    """Build the layout of the non-constant features.

    Features are sorted by their covariance with `y`, so that the hyperparameter samples do not
    depend on the order of the columns.

    Args:
        X: The `n x d` inputs, in raw units.
        y: The `n` centered outcomes.
        features: The description of the columns.
    """
    center, span = compute_center_and_span(features.bounds)
    normalized_X = (X - center) / span
    is_varying = (features.bounds[1] > features.bounds[0]).tolist()

    categorical_columns = {column for columns in features.categories for column in columns}
    numeric_columns = [
        column
        for column in range(len(is_varying))
        if is_varying[column] and column not in categorical_columns
    ]
    if not any(is_varying):
        numeric_columns = [0]
    covariances = (y @ normalized_X).abs().tolist()
    numeric_columns.sort(key=lambda column: -round(covariances[column], ORDERING_DECIMALS))

    categories: list[CategoricalFeature] = []
    sort_keys = []
    for columns in features.categories:
        if not any(is_varying[column] for column in columns):
            continue
        if len(columns) == 1:
            codes = infer_category_codes(features.bounds[:, columns[0]], X[:, columns[0]])
            codes = (codes - center[columns]) / span[columns]
            indicators = (normalized_X[:, columns] == codes).to(y)
            categories.append((columns[0], codes))
        else:
            indicators = normalized_X[:, columns] + 0.5
            categories.append(columns)
        sort_keys.append(-round(float((y @ indicators).norm()), ORDERING_DECIMALS))
    categories = [categories[i] for i in sorted(range(len(categories)), key=sort_keys.__getitem__)]

    skews = 0 * center if features.means is None else (center - features.means) / span
    warping_rates = WARPING_RATE_PER_SKEW * softshrink(skews[numeric_columns], MIN_SKEW)
    # The prior mean must be linear in the prediction of a source task.
    warping_rates[find_source_features(numeric_columns, features)] = 0

    layout = FeatureLayout(numeric_columns, warping_rates, categories)
    first_columns = layout.first_columns
    if features.relevance_weights is not None:
        layout.relevance_weights = features.relevance_weights[first_columns].cpu()
    if features.descriptor_parents:
        parent_columns = [features.descriptor_parents.get(i, i) for i in first_columns]
        parents = [first_columns.index(column) for column in parent_columns]
        layout.parents = torch.tensor(parents, device="cpu")
    return layout


def find_source_features(numeric_columns: Sequence[int], features: FeatureSpec) -> list[int]:
    """Return the positions in `numeric_columns` of the predictions of source tasks."""
    return [i for i, column in enumerate(numeric_columns) if column in features.source_columns]


def infer_category_codes(bounds: Tensor, observed_codes: Tensor) -> Tensor:
    """List the codes that a categorical column can take.

    Args:
        bounds: The lower and upper bound of the column, of shape `2`.
        observed_codes: The `n` values of the column in the data.

    Returns:
        The distinct observed codes and, if they are integers, all other integers within `bounds`.
    """
    low = math.ceil(bounds[0])
    high = math.floor(bounds[1])
    if not (observed_codes == observed_codes.round()).all() or high - low >= MAX_CODE_RANGE:
        return observed_codes.unique()
    integer_codes = torch.arange(low, high + 1, device=observed_codes.device).to(observed_codes)
    return torch.cat([observed_codes, integer_codes]).unique()
