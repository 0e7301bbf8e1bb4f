"""Construction of the `InputError`s that a table can cause."""

import difflib
from collections.abc import Hashable, Iterable, Sequence

MAX_SEPARATE_COLUMNS = 3  # More columns with one problem are reported on a single line.
_MAX_LIST_LENGTH = 500  # Bounds the size of a message about a large table.
_MAX_HINT_NAMES = 30  # Bounds the list of valid names for a wide table.
_MAX_HINT_NAME_LENGTH = 40  # Enough to recognize a name.


def create_input_error(*messages: str) -> Exception:
    """Create an `InputError` with one line for each distinct message."""
    from botorch_mocu.exceptions import InputError  # Subclasses a BoTorch type, so loads PyTorch.

    return InputError(*dict.fromkeys(messages))


def create_unknown_name_error(
    kind: str, name: Hashable, valid_names: Iterable[Hashable]
) -> Exception:
    """Create an `InputError` that suggests the closest valid name, or else lists the valid names.

    Args:
        kind: The noun for what is named, such as "column".
        name: The invalid name.
        valid_names: The names that exist.
    """
    names_by_key = {str(valid_name).casefold(): valid_name for valid_name in valid_names}
    query = str(name).casefold()
    prefixes = query + " ", query + "(", query + "["
    close_keys = [key for key in names_by_key if key.startswith(prefixes)]
    close_keys += difflib.get_close_matches(query, names_by_key, n=1)
    if close_keys:
        hint = f"Did you mean {names_by_key[close_keys[0]]!r}?"
    else:
        examples = list(names_by_key.values())[:_MAX_HINT_NAMES]
        quotes = [repr(example)[:_MAX_HINT_NAME_LENGTH] for example in examples]
        hint = f"There are: {', '.join(quotes)}."
    return create_input_error(f"There is no {kind} {name!r}. {hint}")


def format_list(items: Sequence[object], separator: str = ", ") -> str:
    """Join the first `_MAX_LIST_LENGTH` items with `separator`, and count the remainder."""
    text = separator.join(map(str, items[:_MAX_LIST_LENGTH]))
    if len(items) > _MAX_LIST_LENGTH:
        text += f" and {len(items) - _MAX_LIST_LENGTH:,} more"
    return text
