"""Progress, warnings and errors on stderr."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer
from rich.console import Console

INVALID_INPUT_EXIT_CODE = 2  # As for a usage error.
FAILURE_EXIT_CODE = 1  # Any other error.


def replace_control_characters(text: str) -> str:
    """Replace what a terminal would interpret, such as an escape sequence, by spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def print_message(message: str) -> None:
    """Print one line that is not part of the result."""
    print(replace_control_characters(message), file=sys.stderr)


@contextmanager
def show_spinner(message: str) -> Iterator[Callable[[int, int], None]]:
    """Show a spinner if stderr is a terminal. Yields a function that reports the steps done."""
    console = Console(stderr=True)

    def report_progress(done_count: int, total_count: int) -> None:
        show_line = spinner.update if console.is_terminal else print_message
        show_line(f"{message}: {done_count} of {total_count}")

    with console.status(message) as spinner:
        yield report_progress


@contextmanager
def report_errors() -> Iterator[None]:
    """Print each error and each of this package's warnings as one line.

    Tracebacks and the warnings of libraries are shown only in Python's development mode.
    """

    def show_warning(message: Warning | str, category: type[Warning], *_: Any) -> None:
        if category.__module__ == "botorch_mocu.exceptions" or sys.flags.dev_mode:
            print_message(f"Warning: {message}")

    with warnings.catch_warnings():
        warnings.showwarning = show_warning  # type: ignore[assignment]
        from botorch.exceptions import ModelFittingError

        from botorch_mocu.exceptions import InputError

        try:
            yield
        except InputError as error:
            for message in error.messages:
                print_message(f"Error: {message}")
            raise typer.Exit(INVALID_INPUT_EXIT_CODE) from None
        except ModelFittingError as error:
            print_message(f"Error: {error}")
            raise typer.Exit(FAILURE_EXIT_CODE) from None
        except OSError as error:
            print_message(f"Error: {error.filename}: {error.strerror}.")
            raise typer.Exit(INVALID_INPUT_EXIT_CODE) from None
        except Exception as error:
            if sys.flags.dev_mode:
                raise
            print_message(f"Internal error: {error!r}. Set PYTHONDEVMODE=1 to see its traceback.")
            raise typer.Exit(FAILURE_EXIT_CODE) from None
