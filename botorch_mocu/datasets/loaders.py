"""Locating, downloading and parsing the public data sets."""

from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import pandas as pd

from botorch_mocu.datasets import sources
from botorch_mocu.exceptions import InputError

MAX_PHASE_FEATURES = [
    "C",
    "m",
    "Cv",
    "c",
    "Z",
    "I_dist",
    "e_a",
    "a",
    "Col_M",
    "Col_A",
    "Col_X",
    "order",
    "APF",
]
# The positions of the input columns in the NiTi file.
NITI_FEATURE_COLUMNS = slice(0, 19)
# The positions of the oxidation states and ionic radii in the perovskite stability file.
PEROVSKITE_FEATURE_COLUMNS = slice(6, 12)
# M2AX has 4 atoms per formula unit.
M2AX_ATOM_COUNT = 4
# Allows for the rounding of the mean atomic number in the MAX phase file.
MEAN_ATOMIC_NUMBER_TOLERANCE = 1e-3


class Dataset(NamedTuple):
    """A public data set, with the roles of its columns."""

    data: Any  #: A DataFrame; for copper, a list of `ase.Atoms`.
    features: list[str]  #: The input columns, excluding those that leak a target.
    targets: list[str]  #: The output columns.
    citation: str  #: The source to cite with any result on these data.


def load(name: str, folder: str | PathLike[str] | None = None) -> Dataset:
    """Load a public data set from a local directory, or download and cache it.

    A download comes from a pinned commit and must match its checksum. It needs the `datasets`
    extra.

    Args:
        name: A key of `SOURCES`.
        folder: A directory that is searched recursively for the file. If `None`, download it.

    Returns:
        The data, the names of the feature and target columns, and the citation.
    """
    if name not in sources.SOURCES:
        raise InputError(f"There is no data set {name!r}. Choose from {list(sources.SOURCES)}.")
    source = sources.SOURCES[name]
    path = _download_file(source) if folder is None else next(Path(folder).rglob(source.file), None)
    if path is None:
        raise InputError(f"There is no {source.file} under {folder}.")
    return Dataset(*_read_file(name, path), source.citation)


def _download_file(source: sources.Source) -> Path:
    import pooch  # An optional dependency.

    url = f"{sources.BASE_URL}/{source.repository}/{source.commit}/{quote(source.path)}"
    unzip = pooch.Unzip([f"error_estimation/{source.file}"]) if url.endswith(".zip") else None
    retrieved = pooch.retrieve(
        url, f"sha256:{source.sha256}", path=pooch.os_cache("botorch_mocu"), processor=unzip
    )
    return Path(retrieved[0] if unzip else retrieved)


def _read_file(name: str, path: Path) -> tuple[Any, list[str], list[str]]:
    """Parse the data set `name`, returning its data, feature names and target names."""
    if name == "copper":
        import ase.io  # An optional dependency.

        return ase.io.read(path, ":", format="extxyz"), [], []
    if name == "max_phases":
        frame = _clean_max_phases(pd.read_json(path, precise_float=True))
        return frame, MAX_PHASE_FEATURES, ["K", "G"]
    header = ["organic", "cation", "anion", "hse_gap"] if name == "hybrid_perovskites" else None
    frame = pd.read_csv(path, names=header).dropna(how="all")
    columns = list(frame)
    match name:
        case "niti":
            return frame, columns[NITI_FEATURE_COLUMNS], ["Hysteresis (C)"]
        case "octet_binaries":
            features = [column for column in columns if column.startswith(("IP", "EA", "E_", "r_"))]
            return frame, features, ["energy_diff"]
        case "perovskite_stability":
            return frame, columns[PEROVSKITE_FEATURE_COLUMNS], ["exp_label"]
        case "feynman" | "feynman_units":
            return frame, [], []
        case _:
            return frame, columns[:-1], columns[-1:]


def _clean_max_phases(raw_frame: pd.DataFrame) -> pd.DataFrame:
    """Replace the placeholder columns by their `*_exp` versions, and derive each phase's formula.

    The file distinguishes M2AX (order 1) from M3AX2 (order 2) only by the mean atomic number `Z`.
    """
    from ase.data import atomic_numbers  # An optional dependency.

    M, A, X = (raw_frame[f"{site}_ele"] for site in "MAX")
    total_Z = 2 * M.map(atomic_numbers) + A.map(atomic_numbers) + X.map(atomic_numbers)
    is_m2ax = (raw_frame["Z"] - total_Z / M2AX_ATOM_COUNT).abs() < MEAN_ATOMIC_NUMBER_TOLERANCE
    frame = raw_frame.assign(
        phase=(M + "2" + A + X).where(is_m2ax, M + "3" + A + X + "2"),
        order=2 - is_m2ax.astype(int),
        **{name: raw_frame[f"{name}_exp"] for name in ("K", "G", "a", "c")},
    )
    return frame.rename(columns={"e/a": "e_a"})[["phase", *MAX_PHASE_FEATURES, "K", "G"]]
