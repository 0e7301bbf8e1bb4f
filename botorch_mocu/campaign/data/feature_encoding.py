"""The encoding of a campaign's features, and its inverse."""

from collections.abc import Hashable, Mapping
from functools import cache

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from torch import Tensor

from botorch_mocu.campaign.data.columns import INACTIVE_LEVEL, DesignColumns
from botorch_mocu.campaign.settings import Settings
from botorch_mocu.space.encoding import Encoding
from botorch_mocu.tables import ColumnRoles
from botorch_mocu.tables.errors import create_unknown_name_error


class FeatureEncoding(Encoding):
    """An `Encoding` that sees a named substance's structure, and no value of an inactive factor.

    An inactive category is a level of its own, and an inactive number takes a central value.
    """

    def __init__(
        self,
        features: pd.DataFrame,
        is_log: Mapping[Hashable, bool],
        roles: ColumnRoles,
        settings: Settings,
    ) -> None:
        self._settings = settings
        self._structures = {name: settings.structures[name] for name in roles.named_substances}
        self._central_values = {}
        columns = DesignColumns.from_frame(features, settings)
        for name in settings.activity_conditions:
            if features[name].dtype.kind == "f":
                active_values = np.unique(columns[name][columns.is_active(name)])
                self._central_values[name] = np.median(active_values) if len(active_values) else 0
        substances = roles.substances | roles.named_substances
        super().__init__(self._prepare_features(features), is_log, substances)

    def __call__(self, features: pd.DataFrame) -> Tensor:
        return super().__call__(self._prepare_features(features))

    def _prepare_features(self, features: pd.DataFrame) -> pd.DataFrame:
        if not (self._structures or self._settings.activity_conditions):
            return features
        columns = DesignColumns.from_frame(features, self._settings)
        prepared = features.copy()
        for name in self._settings.activity_conditions:
            if name in self._central_values:
                is_active = columns.is_active(name)
                prepared[name] = np.where(is_active, columns[name], self._central_values[name])
            else:
                prepared[name] = pd.Categorical(columns[name])
        for name, structures in self._structures.items():
            codes, labels = pd.factorize(columns[name])
            for label in labels:
                if label not in structures and label != INACTIVE_LEVEL:
                    kind = f"structure in the range of {name!r} for"
                    raise create_unknown_name_error(kind, label, structures)
            texts = np.array([structures.get(label, INACTIVE_LEVEL) for label in labels], object)
            prepared[name] = pd.Categorical(texts[codes])
        return prepared


class FeatureDecoder:
    """Recovers features from model inputs. A category is that of the nearest given design."""

    def __init__(self, encoding: Encoding, features: pd.DataFrame, encoded_X: Tensor) -> None:
        """Take `n` designs that have every category, and their `n x d` inputs."""
        self._encoding = encoding
        self._features = features
        self._encoded_X = encoded_X.numpy()
        self._get_level_index = cache(self._build_level_index)

    def decode_column(self, X: Tensor, name: Hashable) -> np.ndarray:
        """Recover the `k` values of one feature from `k x d` inputs."""
        encoding = self._encoding
        if name in encoding.axes:
            return (
                encoding.axes[name].unnormalize(X[:, encoding.input_features.index(name)]).numpy()
            )
        if name not in encoding.input_features:
            return self._features[name].to_numpy()[np.zeros(len(X), int)]
        inputs, category_levels, tree = self._get_level_index(name)
        return category_levels[tree.query(X[:, inputs])[1]]

    def _build_level_index(self, name: Hashable) -> tuple[list[int], np.ndarray, KDTree]:
        """Return a category's input columns, its levels, and the k-d tree of their inputs."""
        inputs = [i for i, feature in enumerate(self._encoding.input_features) if feature == name]
        is_first = ~self._features[name].duplicated().to_numpy()
        tree = KDTree(self._encoded_X[is_first][:, inputs])
        return inputs, self._features[name].to_numpy()[is_first], tree
