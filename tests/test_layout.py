"""Imports point down the layers, form no cycle, and load heavy libraries lazily."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import botorch_mocu

PACKAGE = Path(botorch_mocu.__file__).parent
# For each package, its subpackages and modules from the highest layer to the lowest.
LAYERS = {
    "botorch_mocu": [
        "cli",
        "report",
        "campaign",
        "acquisition",
        "models problems datasets",
        "space",
        "tables",
        "decision priors afe plots",
        "numerics",
        "support",
        "exceptions",
    ],
    "botorch_mocu.campaign": [
        "state",
        "analysis",
        "selection",
        "surrogate",
        "data",
        "settings policy",
    ],
    "botorch_mocu.acquisition": ["mocu", "gain", "actions"],
    "botorch_mocu.models": ["bma", "classification", "informed", "sampled", "ensemble", "gp"],
}
MODULE_PATHS = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def list_imports(path):
    """List every imported name, also in functions and under `TYPE_CHECKING`."""
    names = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
    return names


IMPORTS = {module: list_imports(path) for module, path in MODULE_PATHS.items()}


@pytest.mark.parametrize("package", LAYERS)
def test_imports_point_down_the_layers(package):
    depths = {name: depth for depth, layer in enumerate(LAYERS[package]) for name in layer.split()}
    subpackages = {path.parent.name for path in MODULE_PATHS[package].parent.glob("*/__init__.py")}
    assert subpackages <= depths.keys()

    def get_child(name):
        return name.removeprefix(package).split(".")[1] if name.startswith(f"{package}.") else None

    edges = {
        (module, get_child(module), get_child(name))
        for module, names in IMPORTS.items()
        for name in names
        if get_child(module) in depths and get_child(name) in depths
    }
    assert edges
    for module, source, target in edges:
        assert target == source or depths[target] > depths[source], f"{module} imports {target}"


def test_modules_have_no_import_cycle():
    graph = {
        module: {name if name in MODULE_PATHS else name.rpartition(".")[0] for name in names}
        for module, names in IMPORTS.items()
    }
    assert "botorch_mocu.campaign.state" in graph["botorch_mocu.campaign.campaign"]
    TopologicalSorter(graph).prepare()  # Raises CycleError.


def test_only_numerics_imports_private_botorch_names():
    for module, names in IMPORTS.items():
        for name in names:
            if name.startswith("botorch.") and "._" in name:
                assert module.startswith("botorch_mocu.numerics."), f"{module} imports {name}"


def test_heavy_libraries_load_lazily():
    code = (
        "import sys, botorch_mocu, botorch_mocu.cli; assert 'torch' not in sys.modules;"
        "from botorch_mocu import BMAModel, LogMOCU;"
        "assert not {'pandas', 'matplotlib', 'sklearn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_tables_are_read_without_torch():
    code = (
        "import sys; from botorch_mocu.tables import *;"
        "parse_table(read_table(sys.argv[1], ['modulus']), ColumnSpec(['modulus']));"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, PACKAGE.parent / "examples/alloys.csv"], check=True)


def test_every_public_name_resolves():
    assert all(callable(getattr(botorch_mocu, name)) for name in botorch_mocu.__all__)
