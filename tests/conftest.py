from pathlib import Path

import pytest
import torch

DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(autouse=True)
def _seed_generator():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _isolate_cache(tmp_path_factory):
    """Keep the digests that `suggest --output` records out of the user's cache directory."""
    with pytest.MonkeyPatch.context() as patch:
        directory = tmp_path_factory.mktemp("cache")
        patch.setattr("botorch_mocu.report.overwrite.user_cache_path", lambda name: directory)
        yield


@pytest.fixture
def data():
    """The directory of public data sets, which are not part of the project."""
    if not DATA.is_dir():
        pytest.skip("the public data sets are not at ../shared/data")
    return DATA


@pytest.fixture
def real_tables():
    """The directory of published design tables, which are not part of the project."""
    if not (DATA.parent / "tables").is_dir():
        pytest.skip("the published tables are not at ../shared/tables")
    return DATA.parent / "tables"
