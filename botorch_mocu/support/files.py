"""Atomic file writes that preserve permissions, and a write lock between processes."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import IO

from filelock import FileLock

from botorch_mocu.exceptions import InputError

_MAX_NAME_LENGTH = 50  # With a suffix, this many 4-byte characters fit in a 255-byte file name.
_LOCK_MODE = 0o666  # A lock file left by one user's killed process must not block other users.


def write_atomically(path: str | PathLike[str], content: str | bytes) -> None:
    """Replace `path` atomically, so that a crash leaves either the old file or the new one.

    The file keeps its mode, its owner and the links to it. A file with hard links is overwritten
    in-place, which is not atomic.
    """
    real_path = Path(os.path.realpath(path))
    data = content.encode() if isinstance(content, str) else content
    with _report_errors_as(path):
        old_stat = real_path.stat() if real_path.exists() else None
        if old_stat and not (real_path.is_file() and os.access(real_path, os.W_OK)):
            raise OSError(errno.EACCES, "This is not a file that may be written")
        with tempfile.NamedTemporaryFile(
            dir=real_path.parent,
            prefix=f".{real_path.name[:_MAX_NAME_LENGTH]}.",
            suffix=".partial",
            delete_on_close=False,
        ) as temporary:
            _write_and_sync(temporary, data)
            temporary.close()
            if old_stat is None:
                _set_default_mode(Path(temporary.name))
            elif old_stat.st_nlink > 1:  # a new inode would detach the other links
                with real_path.open("r+b") as file:
                    _write_and_sync(file, data)
                return
            else:
                with suppress(AttributeError, PermissionError):
                    user_id = old_stat.st_uid if os.geteuid() == 0 else -1
                    os.chown(temporary.name, user_id, old_stat.st_gid)
                shutil.copymode(real_path, temporary.name)
            os.replace(temporary.name, real_path)


def _write_and_sync(file: IO[bytes], content: bytes) -> None:
    file.write(content)
    file.truncate()
    file.flush()
    os.fsync(file.fileno())


def _set_default_mode(path: Path) -> None:
    """Give `path` the mode of a new file. Reading the umask instead would not be thread-safe."""
    probe = path.with_suffix(".mode")
    probe.touch(exist_ok=False)
    try:
        shutil.copymode(probe, path)
    finally:
        probe.unlink()


@contextmanager
def _report_errors_as(path: str | PathLike[str]) -> Iterator[None]:
    """Make an `OSError` name the user's `path`, not a temporary file or a lock file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextmanager
def acquire_write_lock(path: str | PathLike[str]) -> Iterator[None]:
    """Hold an exclusive advisory lock on `path`, for a read-modify-write cycle."""
    real_path = Path(os.path.realpath(path))
    lock_path = real_path.parent / f".{real_path.name[:_MAX_NAME_LENGTH]}.lock"
    with _report_errors_as(path):
        real_path.parent.stat()  # filelock would create a mistyped directory
        held_lock = FileLock(lock_path, mode=_LOCK_MODE).acquire()
    with held_lock:
        try:
            yield
        finally:
            # Safe while the lock is held: filelock retries if the file that it locked has been
            # unlinked. Windows refuses this, but there filelock deletes the file on release.
            with suppress(OSError):
                lock_path.unlink()


def check_existing_output(path: str | PathLike[str], prefix: str) -> bool:
    """Check that writing to `path` would not overwrite an unrelated file.

    Args:
        path: The output path.
        prefix: The text with which each output of this kind begins.

    Returns:
        True if `path` begins with `prefix`; False if it is missing or empty.

    Raises:
        InputError: If `path` has any other content.
    """
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        header = file.read(len(prefix))
    if header not in (prefix.encode(), b""):
        raise InputError(f"{path} exists, and is not an earlier output. Choose another name.")
    return bool(header)


def write_output(path: str | PathLike[str], text: str, prefix: str) -> None:
    """Write `text` atomically, unless `path` has content that does not begin with `prefix`."""
    check_existing_output(path, prefix)
    write_atomically(path, text)
