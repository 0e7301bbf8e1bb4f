"""PHYSBO and BayBE, each run by the interpreter of a separate environment.

Reads one JSON request per line, and responds with the next experiments. Results are maximized.
"""

import contextlib
import functools
import json
import resource
import sys
import time
import warnings

import numpy as np


def pick_with_physbo(request):
    """Pick a row by exact EI, with the hyperparameters refitted at every step."""
    import physbo

    policy = physbo.search.discrete.Policy(
        test_X=physbo.misc.centering(np.array(request["X"])),
        initial_data=(np.array(request["rows"]), np.array(request["results"])),
    )
    policy.set_seed(len(request["rows"]))
    return [int(policy.bayes_search(max_num_probes=1, score="EI", interval=0, is_disp=False)[0])]


def recommend_with_baybe(space, n, measured, seed, **options):
    """Call the default recommender: random without data, and then qLogEI or a variant."""
    import torch
    from baybe.recommenders import BotorchRecommender, RandomRecommender
    from baybe.targets import NumericalTarget

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    np.random.seed(seed)
    if not len(measured):
        return RandomRecommender().recommend(n, space)
    objective = NumericalTarget("result").to_objective()
    return BotorchRecommender(**options).recommend(n, space, objective, measured)


@functools.cache
def create_substance_parameter(name, smiles):
    """Use the default encoding: Mordred's descriptors, less those that correlate above 0.7."""
    from baybe.parameters import SubstanceParameter

    return SubstanceParameter(name, {text: text for text in smiles})


def pick_with_baybe(request):
    """Pick rows of a table, with text as categorical parameters."""
    import pandas as pd
    from baybe.parameters import (
        CategoricalParameter,
        CustomDiscreteParameter,
        NumericalDiscreteParameter,
    )
    from baybe.searchspace import SearchSpace, SubspaceDiscrete

    frame = pd.DataFrame(request["features"])
    parameters = [
        create_substance_parameter(name, tuple(column))
        if name in request.get("molecules", ())
        else (NumericalDiscreteParameter if column.dtype.kind in "fi" else CategoricalParameter)(
            name, column.unique().tolist()
        )
        for name, column in frame.items()
    ]
    if "descriptors" in request:  # BayBE has no encoding of formulas, so it gets ours
        descriptors = pd.DataFrame(request["descriptors"], frame.iloc[:, 0]).rename(columns=str)
        descriptors += 1e-6 * np.random.default_rng(0).random(
            descriptors.shape
        )  # BayBE rejects duplicates
        parameters = [CustomDiscreteParameter(frame.columns[0], descriptors, decorrelate=False)]
    space = SearchSpace(SubspaceDiscrete(parameters, frame.drop(request["rows"])))
    measured = frame.loc[request["rows"]].assign(result=request["results"])
    seed = request.get("seed", 0) * 1000 + len(measured)
    return recommend_with_baybe(space, request.get("n", 1), measured, seed).index.tolist()


def pick_in_ranges_with_baybe(request):
    """Pick a batch from ranges, and return it with the seconds and the peak GB.

    A mixture is continuous, since its integer grid is too large to enumerate, and is rounded later.
    """
    import pandas as pd
    from baybe import constraints as constraint_types
    from baybe import parameters as parameter_types
    from baybe.searchspace import SearchSpace

    start = time.perf_counter()
    names = list(request["ranges"])
    constraints = []
    max_cardinality = request["max_cardinality"]
    if max_cardinality:
        parameters = [
            parameter_types.NumericalContinuousParameter(name, (0, 100)) for name in names
        ]
        constraints.append(constraint_types.ContinuousLinearConstraint(names, "=", rhs=100))
        constraints.append(
            constraint_types.ContinuousCardinalityConstraint(names, max_cardinality=max_cardinality)
        )
    else:
        parameters = [
            parameter_types.CategoricalParameter(name, definition["values"])
            if "values" in definition
            else parameter_types.NumericalDiscreteParameter(
                name,
                np.arange(
                    definition["between"][0], definition["between"][1] + 1e-9, definition["step"]
                ).tolist(),
            )
            for name, definition in request["ranges"].items()
        ]
    space = SearchSpace.from_product(parameters, constraints)
    measured = pd.DataFrame(request["runs"])
    batch = recommend_with_baybe(
        space, request["n"], measured, request["seed"] * 1000 + len(measured)
    )
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return batch[names].to_dict("list"), time.perf_counter() - start, peak_gb


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        request = json.loads(line)
        pick = {"PHYSBO": pick_with_physbo, "BayBE": pick_with_baybe}[sys.argv[1]]
        with contextlib.redirect_stdout(None):
            response = (pick_in_ranges_with_baybe if "ranges" in request else pick)(request)
        print(json.dumps(response), flush=True)
