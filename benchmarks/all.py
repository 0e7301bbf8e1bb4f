"""Rerun the benchmarks with the options of docs/benchmarks.md. It takes several hours.

Name scripts to run only those. PHYSBO and BayBE are included if PYTHON_PHYSBO and PYTHON_BAYBE name
the interpreters of their environments.
"""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

HAS_BAYBE = "PYTHON_BAYBE" in os.environ
COMMANDS = [
    "discovery",
    *(
        f"discovery --halves test --methods '{method}'"
        for method in ("EI", "BayBE", "PHYSBO")
        if method == "EI" or f"PYTHON_{method.upper()}" in os.environ
    ),
    "chemistry",
    *(["chemistry --part replays --methods BayBE --seeds 4"] if HAS_BAYBE else []),
    "earlier",
    "earlier --methods MultiTaskGP --seeds 3",
    "laws",
    "noisy",
    "predictions",
    "typos --first-seed 10 --seeds 2",
    "failures",
    "generality --part replays",
    "generality --part speed --first-seed 30 --seeds 8",
    "stopping --seeds 2",
    "rules --first-seed 10 --seeds 3",
    "fidelity --seeds 10",
    "fidelity --seeds 4 --methods qMFKG",
    "fidelity --seeds 1 --part speed --functions 'Michalewicz-3;Hartmann-6'",
    "spaces" if HAS_BAYBE else "spaces --methods Campaign",
    "speed --first-seed 10 --seeds 3",
    "scale --first-seed 10 --seeds 1",
    "reading",
    "features --first-seed 12",
    "box --seeds 8 --first-seed 20",
    "box --seeds 3 --first-seed 20 --q 4",
    "box --seeds 1 --first-seed 20 --model default",
    "table --first-seed 20 --seeds 5",
    "fit --seeds 6 --first-seed 40",
    "max_phases",
    "box_objectives --first-seed 20",
    "trade_offs",
    "kuramoto --seeds 3 --runs 20 --sets 5",
    "alloy",
    *(f"knowledge --part {part}" for part in ("landau", "textbook --seeds 12", "cells", "solves")),
    "descriptors",
    "noisy_laws",
    "noisy_laws --part noise --seeds 20",
    "noisy_laws --halves test --seeds 20 --methods 'dqn 750000;random 750000;random 1500000'",
    "report",
    "planning",
    "filtering",
    "checkerboard",
    "ginzburg_landau",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*")
    parser.add_argument("--data", help="the directory of the public data sets")
    parser.add_argument("--tables", help="the directory of the real design tables")
    options = parser.parse_args()
    failed_commands = []
    for command in COMMANDS:
        name, *script_arguments = shlex.split(command)
        if name in (options.scripts or [name]):
            print(f"## {command}\n", flush=True)
            script_arguments += ["--data", options.data] if options.data else []
            script_arguments += ["--tables", options.tables] if options.tables else []
            script = Path(__file__).with_name(f"{name}.py")
            if subprocess.run([sys.executable, script, *script_arguments]).returncode:
                failed_commands.append(command)
    sys.exit(f"Failed: {failed_commands}" if failed_commands else 0)
