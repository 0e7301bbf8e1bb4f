"""The interface of search spaces: enumeration, sampling and feasibility."""

from abc import ABC, abstractmethod


class SearchSpace[ArrayT](ABC):
    """A set of feasible points, which are the rows of `n x d` arrays of type `ArrayT`.

    `BoxSpace` implements it with tensors, for the `bounds` of an acquisition function.
    `ParameterSpace` implements it with NumPy arrays, for the `ranges` of a campaign.
    """

    @abstractmethod
    def enumerate_points(self) -> ArrayT | None:
        """Enumerate the feasible points. The result is cached, so callers must not modify it.

        Returns:
            All `n x d` feasible points, or None if they exceed the space's enumeration limit.

        Raises:
            InputError: If the enumeration contains no feasible point.
        """

    @abstractmethod
    def sample_points(self, n: int, seed: int) -> ArrayT:
        """Sample feasible points that cover the space, including its boundary.

        Args:
            n: The maximum number of points.
            seed: The random seed.

        Returns:
            `k x d` points, with `k <= n`.
        """

    @abstractmethod
    def is_feasible(self, X: ArrayT) -> ArrayT:
        """Test points against the constraints. Bounds and discrete values are not tested.

        Args:
            X: `n x d` points.

        Returns:
            A boolean mask of length `n`.
        """

    @property
    def is_enumerable(self) -> bool:
        """Whether `enumerate_points` returns the points rather than None."""
        return self.enumerate_points() is not None

    def generate_candidates(self, n: int, seed: int) -> ArrayT:
        """Enumerate the feasible points if possible, and otherwise sample them.

        Args:
            n: The maximum size of a sample. An enumeration may be larger.
            seed: The random seed of a sample.

        Returns:
            `k x d` feasible points.
        """
        points = self.enumerate_points()
        return self.sample_points(n, seed) if points is None else points
