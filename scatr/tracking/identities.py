"""Giving queries their IDs and classes at inference. There is no association: an ID stays with its query."""

from dataclasses import dataclass

import numpy as np

from scatr.model.settings import TrackingSettings

NO_ID = -1
# Frame times jitter, so "one second" must be reached by two frames that are 0.49 s apart.
_SLACK = 0.9


@dataclass(frozen=True)
class Identities:
    """What is known of N queries."""

    ids: np.ndarray  # int64 [N], or NO_ID
    unseen: np.ndarray  # [N]: seconds since the query last reached the threshold
    votes: np.ndarray  # [N, K]: class probabilities, summed since the object was first seen
    next_id: int = 0

    @staticmethod
    def blank(classes: int, next_id: int = 0) -> "Identities":
        return Identities(np.empty(0, np.int64), np.empty(0), np.empty((0, classes)), next_id)

    @property
    def classes(self) -> np.ndarray:
        return self.votes.argmax(-1)

    def take(self, index: np.ndarray) -> "Identities":
        return Identities(self.ids[index], self.unseen[index], self.votes[index], self.next_id)

    def update(self, probabilities: np.ndarray, elapsed: float, settings: TrackingSettings) -> "Identities":
        """The identities of a frame's queries, from `probabilities` [N, K]. Those carried come first.

        A class is a vote over the track's life, so it rarely changes. When it does the object gets a new
        ID, because the benchmark, like most consumers, takes an ID's class to be constant.
        """
        fresh = (0, len(probabilities) - len(self.ids))
        ids = np.pad(self.ids, fresh, constant_values=NO_ID)
        earlier = np.pad(self.votes, (fresh, (0, 0))) * (ids != NO_ID)[:, None]
        seen = probabilities.max(-1) >= settings.threshold
        votes = earlier + probabilities * seen[:, None]
        unseen = np.where(seen, 0.0, np.pad(self.unseen, fresh) + elapsed)
        if settings.retire_after:
            ids[unseen >= _SLACK * settings.retire_after] = NO_ID
        born = seen & ((ids == NO_ID) | (votes.argmax(-1) != earlier.argmax(-1)))
        ids[born] = self.next_id + np.arange(born.sum())
        return Identities(ids, unseen, votes, self.next_id + int(born.sum()))
