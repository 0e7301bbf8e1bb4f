"""The held-out error of other designs after one typo of a factor of 10, over the clean table's."""

import numpy as np
import pickers
import protocol
from common import parse_arguments, print_table, run_seeds

MEASURED_COUNT = 30  # `TYPO_RANKS` are ranks among this many results.
TYPO_FACTOR = 10  # A misplaced decimal mark.
TYPO_RANKS = {"Upper quartile": 22, "Median": 15}  # of the altered result, by magnitude


def run_typo_cases(directory, table, method, seed):
    """Return the RMSE and the suspect count, without a typo and then with each kind."""
    designs, true_values = protocol.load_table(directory, table, 200)
    rows, held_out = np.split(
        np.random.default_rng(seed).permutation(len(true_values)), [MEASURED_COUNT]
    )
    outcomes = []
    for rank in (None, *TYPO_RANKS.values()):
        results = true_values[rows].copy()
        if rank is not None:
            results[np.argsort(np.abs(results))[rank]] *= TYPO_FACTOR
        campaign = pickers.create_campaign(designs, rows.tolist(), results)
        errors = (campaign.predict()["result_mean"].to_numpy() - true_values)[held_out]
        outcomes.append([float(np.sqrt(np.mean(errors**2))), len(campaign.suspects)])
    return outcomes


if __name__ == "__main__":
    options = parse_arguments(__doc__, 3)
    tables = list(protocol.load_stored_results(options.tables, "stock"))
    runs = np.array(list(run_seeds(run_typo_cases, options, tables, "Campaign").values()))
    log_ratios = np.log(runs[..., 0] / runs[..., :1, 0])  # tables x seeds x cases
    rows = []
    for case, label in enumerate(["None", *TYPO_RANKS]):
        by_table = log_ratios[..., case].mean(1)
        ratio = np.exp(by_table.mean())
        error = ratio * by_table.std(ddof=1) / len(by_table) ** 0.5
        worst = f"{np.exp(by_table.max()):.2f} ({tables[by_table.argmax()]})"
        flagged = f"{np.mean(runs[:, :, case, 1] > 0):.0%}"
        rows.append([label, f"{ratio:.3f} ± {error:.3f}", worst, flagged])
    print_table(["Typo", "Error ratio", "Worst table", "Runs with a suspect"], rows)
