"""Races one of our ops against its peers, in the same run, once their outputs agree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from bench.timing import MIN_ROUNDS, Call, Timing, memory_bandwidth, time_interleaved, timed

BUDGET_S = 0.15  # for each entrant; rounds go on until it is spent

T = TypeVar("T")
Check = Callable[[Any, Any], object]  # takes our output and a peer's, and raises if they differ


@dataclass(frozen=True)
class Peer:
    name: str
    prepare: Callable[[], Call]  # untimed set-up that returns the call; an ImportError skips the peer
    target: float | None = None  # how many times faster we mean to be
    check: Check | None = None  # in place of the race's


@dataclass
class PeerResult:
    name: str
    target: float | None
    timing: Timing | None = None
    note: str = ""  # why there is no timing


@dataclass(frozen=True)
class Result:
    op: str
    case: str
    device: str
    threads: int
    timing: Timing
    items: float
    unit: str
    bandwidth_share: float | None
    target_s: float | None
    peers: list[PeerResult]


@dataclass
class Race:
    device: str
    threads: int
    quick: bool
    results: list[Result] = field(default_factory=list)

    def pick(self, full: T, *, quick: T) -> T:
        return quick if self.quick else full

    def run(
        self,
        op: str,
        case: str,
        ours: Call,
        *,
        peers: Sequence[Peer],
        check: Check,
        items: float,  # of `unit` per call
        unit: str,
        bytes_moved: int | None = None,  # the least that any implementation must read and write
        target_s: float | None = None,  # the wall time that we mean to stay under
        rounds: int = MIN_ROUNDS,  # 0 times the checked calls, where they are too long to repeat
        wall_only: bool = False,  # on a GPU too: for work in which the host's part counts
    ) -> Result:
        """A missed target is only reported. A peer that crashes or disagrees fails the test, at the end."""
        outcomes = [PeerResult(peer.name, peer.target) for peer in peers]
        entrants, failures = [], []
        expected, timing = timed(ours, self.device)
        for peer, outcome in zip(peers, outcomes, strict=True):
            try:
                call = peer.prepare()
                theirs, first = timed(call, self.device)
                (peer.check or check)(expected, theirs)
                outcome.timing = first
                entrants.append((outcome, call))
            except ImportError as error:
                outcome.note = f"skipped: {_first_line(error)}"
            except Exception as error:
                outcome.note = f"FAILED: {_first_line(error)}"
                failures.append(error)

        if rounds:
            calls = [ours, *(call for _, call in entrants)]
            budget_s = 0 if self.quick else BUDGET_S * len(calls)
            timing, *timings = time_interleaved(calls, self.device, budget_s, rounds, wall_only)
            for (outcome, _), peer_timing in zip(entrants, timings, strict=True):
                outcome.timing = peer_timing
        share = None
        if bytes_moved:
            share = bytes_moved / timing.seconds / memory_bandwidth(self.device, self.threads)
        result = Result(op, case, self.device, self.threads, timing, items, unit, share, target_s, outcomes)
        self.results.append(result)
        if failures:
            raise failures[0]
        return result


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:60]
