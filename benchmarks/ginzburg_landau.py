"""Seconds for stress-strain loops on 64 x 64 cells, alone and in a batch."""

import torch
from common import format_mean_se, parse_arguments, print_table, time_call

from botorch_mocu.problems import DopedAlloy

if __name__ == "__main__":
    options = parse_arguments(__doc__, 3, device="cpu", batch=8)
    rows = []
    for batch_size in (1, options.batch):
        dopants = torch.tensor([[25, 2.0, 1000]], device=options.device).expand(batch_size, -1)

        def simulate_loop(seed, dopants=dopants):
            return DopedAlloy(dopants, seed=seed).loop().dissipation.tolist()

        rows.append(
            [
                batch_size,
                format_mean_se([time_call(simulate_loop, seed)[1] for seed in options.seeds], 2),
            ]
        )
    print_table(["Samples", "Seconds"], rows)
