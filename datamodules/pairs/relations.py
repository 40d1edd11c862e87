"""Time thresholds and the graph of users and partners, computed from the training replies."""

from typing import Any, NamedTuple

import numpy as np

from inrole.datamodules.loading.cache import CacheEntry, MmapAttributesMixin
from inrole.datamodules.messages.timeline import Timeline

NO_PARTNER = -1
OVERSAMPLING_FACTOR = 8  # candidates drawn for each user of a group, if they must be filtered by common partners


class AdjacencyList(NamedTuple):
    """The sorted, distinct neighbors of each node, in CSR format."""

    values: np.ndarray
    offsets: np.ndarray

    def get_neighbors(self, node: int) -> np.ndarray:
        """The neighbors of `node`."""
        return self.values[self.offsets[node] : self.offsets[node + 1]]


def _build_adjacency(sources: np.ndarray, targets: np.ndarray, node_count: int) -> AdjacencyList:
    edges = np.sort(sources.astype(np.int64) * node_count + targets)
    edges = edges[np.diff(edges, prepend=-1) > 0]  # removes duplicates
    offsets = np.searchsorted(edges, np.arange(node_count + 1) * node_count)
    return AdjacencyList(edges % node_count, offsets)


def _build_indexes(timeline: Timeline, quantiles: list[float]) -> dict[str, Any]:
    turns = timeline.turns
    replies = timeline.replies
    user_count = len(turns.authors)
    user = turns.author[replies]
    partner = turns.author[turns.parent[replies]]
    time = turns.time[replies]

    gaps = np.abs(np.diff(time))[user[1:] == user[:-1]]
    response_gap, burst_gap = np.quantile(gaps if len(gaps) else [0], quantiles).tolist()

    order = np.lexsort((partner, user))
    same_user_and_partner = (np.diff(user[order]) == 0) & (np.diff(partner[order]) == 0)
    pair_starts = np.flatnonzero(same_user_and_partner & (np.abs(np.diff(time[order])) <= response_gap))

    repliers = _build_adjacency(partner, user, user_count)
    has_shared_partner = np.diff(repliers.offsets)[partner] > 1
    partners = _build_adjacency(user[has_shared_partner], partner[has_shared_partner], user_count)
    return {
        "response_gap": response_gap,
        "burst_gap": burst_gap,
        "changes_partner": bool(((np.diff(user) == 0) & (np.diff(partner) != 0)).any()),
        "close": replies[np.stack([order[pair_starts], order[pair_starts + 1]], axis=1)],
        "close_offsets": np.searchsorted(user[order[pair_starts]], np.arange(user_count + 1)),
        "repliers": repliers.values,
        "replier_offsets": repliers.offsets,
        "partners": partners.values,
        "partner_offsets": partners.offsets,
    }


class Relations(MmapAttributesMixin):
    """Thresholds and indexes, from which pairs are drawn without enumerating them.

    Args:
        timeline: The training replies.
        response_quantile: The quantile of the gaps between a user's consecutive replies that gives t̃.
        burst_quantile: The same for t̂.
        cache_entry: Stores the result.

    Attributes:
        response_gap, burst_gap: The paper's t̃ and t̂, in seconds.
        close: `[P, 2]`, turns of one user to one partner that follow each other within t̃, by user.
        changes_partner: Someone has answered two different people.
    """

    response_gap: float
    burst_gap: float
    close: np.ndarray
    close_offsets: np.ndarray
    changes_partner: bool

    def __init__(
        self, timeline: Timeline, response_quantile: float, burst_quantile: float, cache_entry: CacheEntry
    ) -> None:
        self._arrays = cache_entry.get_or_build(lambda: _build_indexes(timeline, [response_quantile, burst_quantile]))
        self.attach_arrays(self._arrays, "response_gap", "burst_gap", "close", "close_offsets", "changes_partner")

    @property
    def repliers(self) -> AdjacencyList:
        """For each partner, the users who answered them."""
        return AdjacencyList(self._arrays["repliers"], self._arrays["replier_offsets"])

    @property
    def partners(self) -> AdjacencyList:
        """For each user, the partners whom they and at least one other user answered."""
        return AdjacencyList(self._arrays["partners"], self._arrays["partner_offsets"])

    def get_close_pairs(self, user: int) -> np.ndarray:
        """The rows of `close` that belong to `user`."""
        return self.close[self.close_offsets[user] : self.close_offsets[user + 1]]

    def count_common_partners(self, user: int, other_user: int) -> int:
        """The number of partners that both `user` and `other_user` answered."""
        shorter, longer = sorted((self.partners.get_neighbors(user), self.partners.get_neighbors(other_user)), key=len)
        if not len(shorter):
            return 0
        indices = np.searchsorted(longer, shorter).clip(max=len(longer) - 1)
        return int((longer[indices] == shorter).sum())

    def draw_user_group(
        self, user: int, max_count: int, min_common_partners: int, rng: np.random.Generator
    ) -> tuple[int, list[int]]:
        """Draw one of a user's partners, or `NO_PARTNER`, and other users who answered that partner.

        Args:
            user: The user's index, which the result does not include.
            max_count: The maximum number of other users.
            min_common_partners: The partners that each must have in common with `user`.
            rng: The random generator.
        """
        partners = self.partners.get_neighbors(user)
        if not len(partners):
            return NO_PARTNER, []
        partner = int(partners[rng.integers(len(partners))])
        repliers = self.repliers.get_neighbors(partner)
        sample_size = max_count + 1  # the sample may include `user`
        if min_common_partners > 1:
            sample_size *= OVERSAMPLING_FACTOR
        candidates = rng.choice(repliers, min(len(repliers), sample_size), replace=False).tolist()
        others = [other for other in candidates if other != user]
        if min_common_partners > 1:
            others = [other for other in others if self.count_common_partners(user, other) >= min_common_partners]
        return partner, others[:max_count]
