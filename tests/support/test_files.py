import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from botorch_mocu.support.files import acquire_write_lock, write_atomically


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX modes")
def test_new_file_mode_follows_umask(tmp_path):
    previous_umask = os.umask(0o027)
    try:
        write_atomically(tmp_path / "new", "text")
    finally:
        os.umask(previous_umask)
    assert (tmp_path / "new").stat().st_mode & 0o777 == 0o640


def test_concurrent_writers_lose_no_update_and_leave_no_other_file(tmp_path):
    path = tmp_path / "count"
    path.write_text("0")

    def increment_count(_):
        with acquire_write_lock(path):
            write_atomically(path, str(int(path.read_text()) + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_count, range(100)))
    assert path.read_text() == "100"
    assert list(tmp_path.iterdir()) == [path]


def test_missing_directory_is_reported_and_not_created(tmp_path):
    path = tmp_path / "typo" / "file"
    with pytest.raises(FileNotFoundError) as error, acquire_write_lock(path):
        pass
    assert error.value.filename == str(path)
    assert not path.parent.exists()
