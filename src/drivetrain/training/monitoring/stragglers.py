"""Finds a rank that is steadily slower than its work explains."""

import numpy as np

_STEPS = 10  # or as many as take the time below
_SECONDS = 5  # any machine hiccups for less
_SLOWER = 1.3
_STEADY = 0.8  # the share of the steps in which it must be that slow


class Stragglers:
    """Compares each rank's compute time with the others' over a window of steps."""

    def __init__(self, hosts: list[str]) -> None:
        self.hosts = hosts
        self._steps = list[tuple[np.ndarray, np.ndarray]]()  # each rank's seconds, and those that its work explains
        self._seconds, self._named = 0.0, set[int]()

    def note(self, work: list[float], seconds: list[float]) -> list[str]:
        """Records each rank's work and compute time in a step, and returns a warning for each new straggler."""
        if len(self.hosts) < 2 or not any(work):
            return []
        took, done = np.array(seconds), np.maximum(work, 1)
        # Small steps are mostly overhead, so less work is not expected to take less time.
        rates = took / done
        explained = np.maximum(_median_of_others(took), done * _median_of_others(rates))
        self._steps.append((took, explained))
        self._seconds += took.max()
        if len(self._steps) < _STEPS or self._seconds < _SECONDS:
            return []

        took, explained = np.array(self._steps).transpose(1, 0, 2)
        self._steps, self._seconds = [], 0.0
        slow = set(np.flatnonzero((took > _SLOWER * explained).mean(0) >= _STEADY).tolist())
        new, self._named = slow - self._named, slow
        return [
            f"rank {rank} on {self.hosts[rank]} is slow: over the last {len(took):,} steps it took "
            f"{took[:, rank].sum() / explained[:, rank].sum():.1f} times as long as its work explains, "
            "and the others waited for it"
            for rank in sorted(new)
        ]


def _median_of_others(values: np.ndarray) -> np.ndarray:
    """For each rank, the median of the other ranks' values."""
    order, middle = np.sort(values), (len(values) - 1) // 2
    return np.where(values <= order[middle], order[middle + 1], order[middle])
