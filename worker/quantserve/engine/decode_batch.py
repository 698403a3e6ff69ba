"""The persistent batch: sequences that get one row in every step, with nothing to decide about it.

Their rows and tokens are kept in columns, so a step costs no Python for each of them. A member's `Sequence` stands
still meanwhile. It is caught up when it is due, which is when its blocks run out, and when it leaves.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from typing import NamedTuple

import numpy as np

from quantserve.engine.cache.manager import CacheManager
from quantserve.engine.messages import NextTokens
from quantserve.engine.sequence import Sequence
from quantserve.engine.step import NO_TOKEN, PENDING_TOKEN, Chunk, Decodes
from quantserve.models.describe.caches import BLOCK_SIZE

LONGEST_STAY = 4 * BLOCK_SIZE  # the most steps until a member is due
_KEPT_STEPS = LONGEST_STAY + BLOCK_SIZE  # of tokens: a stay's, and those that were in flight when it began


class _Roster(NamedTuple):
    """The members by row. It never changes, so steps share it until somebody joins or leaves."""

    request_ids: list[int]
    request_indexes: np.ndarray
    offsets: np.ndarray  # from a step's number to the row's place in it
    state_slots: np.ndarray
    pending_tokens: np.ndarray


class _InFlight(NamedTuple):
    number: int
    roster: _Roster
    departed: dict[int, Sequence]  # by row: those that have left since it was written


class Departure(NamedTuple):
    """A row of one that is no longer a member, which takes its token in as from any chunk."""

    sequence: Sequence
    chunk: Chunk
    token: int


class DecodeBatch:
    def __init__(self, cache: CacheManager, max_requests: int, *, runs_ahead: bool) -> None:
        self._cache = cache
        self._runs_ahead = runs_ahead
        self._members: list[Sequence] = []  # by row
        self._columns = np.zeros((4, max_requests), np.int64)  # a roster's first four
        self._roster: _Roster | None = None
        self._by_index: dict[int, Sequence] = {}
        self._endings = Counter([NO_TOKEN])  # how many members each token would end
        self._due: defaultdict[int, list[Sequence]] = defaultdict(list)  # by step
        # Only the steps that it has rows in are numbered.
        self._written = 0
        self._taken = 0
        self._in_flight: deque[_InFlight] = deque()
        self._tokens = np.zeros((_KEPT_STEPS, max_requests), np.int32)  # a ring of steps, by request index

    def __len__(self) -> int:
        return len(self._members)

    def join(self, sequence: Sequence) -> None:
        """It has just been given a token. It is due before its first row."""
        sequence.batch_row = len(self._members)
        sequence.batch_written = sequence.batch_taken = sequence.batch_due = self._written
        self._due[self._written].append(sequence)
        self._members.append(sequence)
        self._by_index[sequence.index] = sequence
        offset = sequence.scheduled - self._written
        self._columns[:, sequence.batch_row] = sequence.id, sequence.index, offset, self._cache.state_slot(sequence)
        self._roster = None
        self._endings.update(sequence.stop_token_ids)
        self._tokens[(self._taken - 1) % _KEPT_STEPS, sequence.index] = sequence.tokens[-1]

    def leave(self, sequence: Sequence) -> None:
        self.catch_up(sequence)
        for step in self._in_flight:
            if step.number >= sequence.batch_taken:
                step.departed[step.roster.request_ids.index(sequence.id)] = sequence
        if sequence.batch_due in self._due:
            self._due[sequence.batch_due].remove(sequence)
        for token in sequence.stop_token_ids:
            self._endings[token] -= 1
            if not self._endings[token]:
                del self._endings[token]
        del self._by_index[sequence.index]

        last = self._members.pop()
        if last is not sequence:
            self._members[sequence.batch_row] = last
            self._columns[:, sequence.batch_row] = self._columns[:, last.batch_row]
            last.batch_row = sequence.batch_row
        sequence.batch_row = -1
        self._roster = None

    def take_due(self) -> list[Sequence]:
        """Caught up. Each must `leave` or `stay` before the next step is written."""
        due = self._due.pop(self._written, [])
        for sequence in due:
            self.catch_up(sequence)
        return due

    def stay(self, sequence: Sequence, *, until: int) -> None:
        """It is due again before its row at that position, which is at most `LONGEST_STAY` away."""
        sequence.batch_due = self._written + until - sequence.scheduled
        self._due[sequence.batch_due].append(sequence)

    def catch_up(self, sequence: Sequence) -> None:
        """Bring a member to where it would be if each of its rows had been a chunk."""
        rows = self._written - sequence.batch_written
        tokens = max(self._taken - sequence.batch_taken, 0)
        if tokens:
            first = sequence.batch_taken % _KEPT_STEPS
            sequence.tokens += self._tokens[first : first + tokens, sequence.index].tolist()
            if (wrapped := first + tokens - _KEPT_STEPS) > 0:
                sequence.tokens += self._tokens[:wrapped, sequence.index].tolist()
        sequence.batch_written += rows
        sequence.batch_taken += tokens
        sequence.scheduled += rows
        sequence.steps_in_flight += rows - tokens
        sequence.samples_in_flight += rows - tokens
        self._cache.commit([sequence])

    def write(self) -> Decodes | None:
        """A row for each member, which moves past it."""
        if not self._members:
            return None
        roster = self._roster = self._roster or self._new_roster()
        token_ids = roster.pending_tokens
        if not self._runs_ahead:
            token_ids = self._tokens[(self._taken - 1) % _KEPT_STEPS].take(roster.request_indexes)
        places = roster.offsets + self._written
        self._in_flight.append(_InFlight(self._written, roster, departed={}))
        self._written += 1
        return Decodes(roster.request_indexes, places, token_ids, roster.state_slots)

    def take_in(self, tokens: list[int]) -> tuple[NextTokens, list[Departure]]:
        """The tokens of the oldest step's rows. A member leaves if its own ends it."""
        number, roster, departed = self._in_flight[0]
        if not self._endings.keys().isdisjoint(tokens):
            for row, token in enumerate(tokens):
                if token in self._endings and row not in departed:
                    sequence = self._by_index[int(roster.request_indexes[row])]
                    if token == NO_TOKEN or token in sequence.stop_token_ids:
                        self.leave(sequence)
        self._in_flight.popleft()
        self._tokens[number % _KEPT_STEPS].put(roster.request_indexes, tokens)
        self._taken += 1
        if not departed:
            return NextTokens(roster.request_ids, tokens), []

        others = NextTokens(roster.request_ids.copy(), tokens.copy())
        departures = []
        for row in sorted(departed, reverse=True):
            place = int(roster.offsets[row]) + number
            chunk = Chunk(int(roster.request_indexes[row]), place, place + 1, new_tokens=(), samples=1)
            departures.append(Departure(departed[row], chunk, others.token_ids.pop(row)))
            del others.request_ids[row]
        return others, departures[::-1]

    def _new_roster(self) -> _Roster:
        count = len(self._members)
        request_ids, request_indexes, offsets, state_slots = self._columns[:, :count].copy()
        return _Roster(request_ids.tolist(), request_indexes, offsets, state_slots, np.full(count, PENDING_TOKEN))
