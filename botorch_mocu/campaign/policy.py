"""Tuning constants and size limits of a campaign that are not user settings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    """Compute budgets and thresholds of a campaign.

    Attributes:
        min_measured_designs: The number of measured designs that a surrogate requires.
        max_measured_designs: The largest supported number of measured designs.
        max_contexts: The largest supported number of contexts. An action's cost is its square.
        max_batch_size: The largest `n` of `Campaign.ask`.
        num_finalists: With one output, the candidates whose exact gain is computed per pick.
        num_multi_output_finalists: The same with several outputs, plus twice the batch size.
        screening_pool_size: The candidates that are screened again for later picks of a batch.
        context_pool_size: With contexts, the candidates that are screened at all.
        confirmation_ratio: An unmeasured recommendation is suggested once its margin over the best
            measured design is this many times the gain of any other experiment.
        num_initial_samples: The points sampled from large ranges to start the evolutionary search.
        min_search_generations: The generations of that search. Every second parameter adds one.
        log_scale_ratio: A positive range without a step is log-scaled from this `high / low`.
        min_source_spread: Source tasks warm-start the first batch if the sd of their standardized
            predictions is at least this.
        min_success_discount: A candidate whose gain is discounted by a smaller factor, for its
            risk of failure, is excluded while there are enough others.
        safe_success_probability: From this probability of success, a design is not penalized as
            an action, and its gain as an experiment is discounted by that probability alone.
        hidden_deviation_scale: In the remaining MOCU, the scale of an unmeasured design's Student-t
            deviation, as a fraction of the leave-one-out error.
    """

    min_measured_designs: int = 3
    max_measured_designs: int = 5000
    max_contexts: int = 1000
    max_batch_size: int = 100
    num_finalists: int = 24
    num_multi_output_finalists: int = 48
    screening_pool_size: int = 1024
    context_pool_size: int = 512
    confirmation_ratio: float = 3.0
    num_initial_samples: int = 1024
    min_search_generations: int = 8
    log_scale_ratio: float = 1000.0
    min_source_spread: float = 0.3
    min_success_discount: float = 0.6
    safe_success_probability: float = 0.9
    hidden_deviation_scale: float = 0.1


POLICY = Policy()
