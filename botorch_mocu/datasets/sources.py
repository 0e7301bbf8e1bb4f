"""The download location, checksum and citation of each public data set."""

from typing import NamedTuple

BASE_URL = "https://raw.githubusercontent.com"


class Source(NamedTuple):
    """A file in a GitHub repository, at a pinned commit."""

    file: str  # The file name that `load` looks for in a local directory.
    citation: str
    repository: str
    commit: str
    path: str  # The path within the repository.
    sha256: str  # The checksum of the download.


SOURCES = {
    "max_phases": Source(
        "all_ego_data_final.json",
        "Talapatra et al., Phys. Rev. Mater. 2, 113803 (2018)",
        "anjanatalapatra/Journal_articles",
        "139042f399160ec9c387a94b767f248d218ddbfa",
        "EGO_paper_PRM_R2/data/error_estimation.zip",
        "ed32734a015ffe597f799b410d3d90c474abe2583140b5c0ba2bbbb7a3d50148",
    ),
    "copper": Source(
        "Cu-POET.extxyz",
        "Hernandez et al., npj Comput. Mater. 5, 112 (2019)",
        "jla-gardner/load-atoms",
        "d4da06370041fd7aedcbe5cdde46fa33ed1db1da",
        "database/Cu-POET-19/Cu-POET.extxyz",
        "eb9b163e1534273df0e172a84fca82cd58abad0829844b7837c39d08fce50658",
    ),
    "agnp": Source(
        "AgNP_dataset.csv",
        "Mekki-Berrada et al. (2021); Liang et al., npj Comput. Mater. 7, 188 (2021)",
        "PV-Lab/Benchmarking",
        "7585c517ad88e676c42c6bf24a8ad278e01ddb21",
        "datasets/AgNP_dataset.csv",
        "d25ec6fbb178bbb1b58350ff1c933034b409cdced4f9b20f7d7be61ffaed0d08",
    ),
    "crossed_barrel": Source(
        "Crossed barrel_dataset.csv",
        "Gongora et al. (2020); Liang et al., npj Comput. Mater. 7, 188 (2021)",
        "PV-Lab/Benchmarking",
        "7585c517ad88e676c42c6bf24a8ad278e01ddb21",
        "datasets/Crossed barrel_dataset.csv",
        "2c01f875f3c210e986ca6142bf20f417884c2ad7d6f008c2fc574b44a3d5f606",
    ),
    "perovskite": Source(
        "Perovskite_dataset.csv",
        "Sun et al. (2021); Liang et al., npj Comput. Mater. 7, 188 (2021)",
        "PV-Lab/Benchmarking",
        "7585c517ad88e676c42c6bf24a8ad278e01ddb21",
        "datasets/Perovskite_dataset.csv",
        "9e9c5c2c698902ae17ba5e8f037c7f10d5889c02a419fe3897e4724f805263b9",
    ),
    "hybrid_perovskites": Source(
        "hybrid_perovskites.csv",
        "Häse et al., Olympus",
        "aspuru-guzik-group/olympus",
        "440b6b58ebfcaa2391cff7e94b570fb4fda98d68",
        "src/olympus/datasets/dataset_perovskites/data.csv",
        "ba55731336cf68a2fcc2a8c6b542ee06d4c238c91ced27d243ce9de95f8d6518",
    ),
    "niti": Source(
        "niti_alloys.csv",
        "Hossein Zadeh et al., Mater. Des. 244, 113096 (2024)",
        "sinazadeh/Phase-Compatibility-Model-NiTi",
        "a1b4fd889b2a6ee7c7857a4d4e29fd7007e67923",
        "data.csv",
        "92c6bad1bce0dc0a23f2337d71538aac897890230ad249191d1322b00ee37ad9",
    ),
    "octet_binaries": Source(
        "octet_binaries.csv",
        "Ghiringhelli et al., Phys. Rev. Lett. 114, 105503 (2015)",
        "ahmetcik/CompressedSensing4MaterialsScience",
        "60396f168eb2920df30f9f30d8d8023c721d1ae8",
        "data/data_table.csv",
        "3fe488c32db6e07316c8b3c18c7ceb7cdaa6b27d50801a4a378ce43945d5ef3d",
    ),
    "perovskite_stability": Source(
        "perovskite_stability.csv",
        "Bartel et al., Sci. Adv. 5, eaav0693 (2019)",
        "CJBartel/perovskite-stability",
        "965b8de5b379dde09a6cb1f223ae0f0b9d3ce54e",
        "TableS1.csv",
        "bea471ddb1ed63dcb94cc9cbc58c73f3bc1a12918e96cf24818b3aea2cbe3656",
    ),
    "feynman": Source(
        "FeynmanEquations.csv",
        "Udrescu and Tegmark, arXiv 1905.11481",
        "WassimTenachi/PhySO",
        "bfbfa88d5def09d3d0cd47f3e2252b5a25836721",
        "physo/benchmark/FeynmanDataset/FeynmanEquations.csv",
        "54d5de8c56716fa92691c3886da1b8aa3b05d046077504fe0cc231b413af0e4e",
    ),
    "feynman_units": Source(
        "units.csv",
        "Udrescu and Tegmark, arXiv 1905.11481",
        "WassimTenachi/PhySO",
        "bfbfa88d5def09d3d0cd47f3e2252b5a25836721",
        "physo/benchmark/FeynmanDataset/units.csv",
        "8357bad4bced4d64dc4be31194afb3dabd0ba02c93ab2fa8687f75a18ec7ee05",
    ),
}
