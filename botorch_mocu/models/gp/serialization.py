"""Pickling under stable names, so that saved models do not depend on the module layout.

A pickle names one function, `botorch_mocu.models.restore_module`, and passes it a registry name.
Classes and functions can then move or be renamed without invalidating saved files.
"""

from collections.abc import Callable, Mapping
from functools import update_wrapper
from typing import Any, ClassVar, SupportsIndex

from botorch_mocu.exceptions import InputError

_REGISTRY: dict[str, type[Serializable] | SerializableFunction] = {}


def restore_module(pickle_name: str) -> Any:
    """Create the object that a pickle refers to. Only `pickle` and `copy` need to call this.

    Args:
        pickle_name: The registry name of a class or function.

    Returns:
        An uninitialized instance of the class, whose state the caller sets, or the function.
    """
    if pickle_name not in _REGISTRY:
        raise InputError(
            f"The saved model contains the unknown type {pickle_name!r}. "
            "Upgrade botorch_mocu to the version that saved it."
        )
    entry = _REGISTRY[pickle_name]
    return object.__new__(entry) if isinstance(entry, type) else entry


# Pickles record this path, so it must be the public one.
restore_module.__module__ = "botorch_mocu.models"


class Serializable:
    """A mixin for classes that a saved model can contain. It must be the first base class.

    The state is stored under the attribute names. To rename an attribute and keep the file format,
    map its new name to the stored key with `state_keys`.

    Example:
        >>> class MyKernel(Serializable, Kernel, pickle_name="my_kernel"): ...
    """

    _pickle_name: ClassVar[str | None] = None
    _key_by_attribute: ClassVar[dict[str, str]] = {}
    _attribute_by_key: ClassVar[dict[str, str]] = {}

    def __init_subclass__(
        cls,
        pickle_name: str | None = None,
        state_keys: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        """Register the class. One without a `pickle_name`, such as a user's, pickles by path."""
        super().__init_subclass__(**kwargs)
        cls._pickle_name = pickle_name
        if pickle_name is not None:
            _REGISTRY[pickle_name] = cls
            cls._key_by_attribute = dict(state_keys or {})
            cls._attribute_by_key = {key: name for name, key in cls._key_by_attribute.items()}

    @classmethod
    def register_legacy_keys(cls, attribute_by_key: Mapping[str, str]) -> None:
        """Accept state keys that earlier releases wrote, given the attribute name for each."""
        cls._attribute_by_key = cls._attribute_by_key | dict(attribute_by_key)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        if self._pickle_name is None:
            return super().__reduce_ex__(protocol)
        state = _rename_keys(self.__getstate__(), self._key_by_attribute)
        return restore_module, (self._pickle_name,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `Kernel.__setstate__` adopts the dictionary, which a shallow copy must not share.
        state = dict(_rename_keys(state, self._attribute_by_key))
        set_base_state = getattr(super(), "__setstate__", vars(self).update)
        set_base_state(state)


def _rename_keys(state: Any, new_keys: Mapping[str, str]) -> Any:
    if not new_keys:
        return state
    return {new_keys.get(key, key): value for key, value in state.items()}


class SerializableFunction[**Parameters, Result]:
    """A function that pickles by its registry name."""

    def __init__(self, function: Callable[Parameters, Result], pickle_name: str) -> None:
        update_wrapper(self, function)
        self._function = function
        self._pickle_name = pickle_name

    def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_module, (self._pickle_name,)


def serializable_function[**Parameters, Result](
    pickle_name: str,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Decorate a module-level function that a saved model can contain."""

    def register_function(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        wrapper = SerializableFunction(function, pickle_name)
        _REGISTRY[pickle_name] = wrapper
        return wrapper

    return register_function
