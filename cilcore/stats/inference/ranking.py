"""Ranks of the arms within a condition, and mean ranks, reversals and Friedman's test across conditions."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.stats import friedmanchisquare, rankdata

from cilcore.stats.caveats import describe_fixed_size_requirement
from cilcore.stats.inference.pairs import get_pairs_by_other_arm, is_significantly_better
from cilcore.stats.inference.units import Moments
from cilcore.stats.observations import Floats, Observations
from cilcore.stats.responses import Friedman, MeanRank, Pair, Rank, Reversal

MIN_FRIEDMAN_DATASETS = 5


def compute_ranks(moments: Moments, table: Floats, lower_is_better: bool) -> Floats:
    """Return each arm's rank from 1, or NaN if it has no result. `table` is `SharedCells.table`.

    Arms with a single unit cannot be tested, so they rank after all arms that can.
    """
    scores = moments.mean + _compute_block_adjustment(table, moments.mean)
    by_score = rankdata(scores if lower_is_better else -scores, nan_policy="omit")
    return np.asarray(rankdata(by_score + len(scores) * (moments.n < 2), nan_policy="omit"))


def _compute_block_adjustment(table: Floats, means: Floats) -> Floats:
    """Return the adjustment of each mean for missing cells, from a least-squares fit of additive arm and cell effects.

    Without it, an arm that has finished only the easier class orders would rank first.
    """
    present = ~np.isnan(table)
    if not present.any():
        return np.zeros(len(table))
    weights = present / present.sum(axis=0)
    residual = np.where(present, table - means[:, None], 0)
    within_cell = (residual - present * (weights * residual).sum(axis=0)).sum(axis=1)
    information_matrix = np.diag(present.sum(axis=1)) - np.einsum("ac,bc->ab", weights, present.astype(np.float64))
    adjustment = np.linalg.lstsq(information_matrix, within_cell, rcond=1e-10)[0]
    # Rounding error must not reorder arms with equal means.
    return np.where(np.abs(adjustment) > 1e-12 * np.nanmax(np.abs(means)), adjustment, 0)


def mark_among_best(best: str, pairs: Sequence[Pair], lower_is_better: bool) -> dict[str, bool]:
    """Map each tested arm to whether it is not significantly worse than `best`. Empty if `best` was not tested."""
    tested = {
        name: not is_significantly_better(best, pair, lower_is_better)
        for name, pair in get_pairs_by_other_arm(pairs, best).items()
        if pair.outcome != "untested"
    }
    return {best: True} | tested if tested else {}


def find_reversals(ranking: Sequence[Rank], pairs: Sequence[Pair], lower_is_better: bool) -> list[Reversal]:
    rows = {(arm.condition, arm.name): arm.row for arm in ranking}
    wins: dict[tuple[str, str], list[str]] = defaultdict(list)
    for pair in pairs:
        if pair.reject and pair.condition is not None:
            first = rows[pair.condition, pair.group1]
            second = rows[pair.condition, pair.group2]
            wins[
                (first, second) if is_significantly_better(pair.group1, pair, lower_is_better) else (second, first)
            ].append(pair.condition)
    row_indices = {row: index for index, row in enumerate(dict.fromkeys(rows.values()))}
    return [
        Reversal(first=first, second=second, first_wins_in=wins[first, second], second_wins_in=wins[second, first])
        for first, second in sorted(wins, key=lambda row_pair: (row_indices[row_pair[0]], row_indices[row_pair[1]]))
        if row_indices[first] < row_indices[second] and (second, first) in wins
    ]


def compute_mean_ranks(
    observations: Observations, rankings: Mapping[str | None, Sequence[Rank]]
) -> tuple[list[MeanRank], Friedman]:
    """Return the mean ranks and Friedman's test. To avoid bias, exclude rows that lack a result in any condition."""
    by_row = [{arm.row: arm for arm in ranking if arm.rank is not None} for ranking in rankings.values()]
    rows = [row for row in by_row[0] if all(row in condition_rows for condition_rows in by_row)]
    ranks = np.array([rankdata([arms[row].rank for row in rows]) for arms in by_row])
    means = [
        MeanRank(row=row, colour=by_row[0][row].colour, mean_rank=mean)
        for row, mean in zip(rows, ranks.mean(axis=0).tolist(), strict=True)
    ]
    datasets = np.array([observations.datasets.get(condition, "") for condition in rankings])
    # Conditions on one dataset are not independent, so they form one block.
    blocks = np.array([ranks[datasets == dataset].mean(axis=0) for dataset in np.unique(datasets)])
    return sorted(means, key=lambda row: row.mean_rank) if len(rows) > 1 else [], _run_friedman_test(
        observations, blocks
    )


def _run_friedman_test(observations: Observations, blocks: Floats) -> Friedman:
    dataset_count, row_count = blocks.shape
    if dataset_count < MIN_FRIEDMAN_DATASETS:
        reason = f"Friedman's test needs {MIN_FRIEDMAN_DATASETS} datasets that are known to be distinct"
    elif row_count < 3:
        reason = "Friedman's test needs 3 arms with results in every condition"
    elif observations.open_ended_cause:
        reason = describe_fixed_size_requirement("Friedman's test", observations.open_ended_cause)
    elif not np.ptp(blocks, axis=1).any():
        reason = "the arms tie on every dataset"
    else:
        statistic, p = friedmanchisquare(*blocks.T)
        return Friedman(datasets=dataset_count, statistic=statistic, p=p)
    return Friedman(datasets=dataset_count, reason=reason)
