"""Which adapters a worker has in use, and whose turn it is when there is no room for another. No I/O.

Adapters that are in steady use would keep a further one out for ever. So a request that has waited reserves the next
room: the adapter with the fewest requests then takes no new ones, until its last has ended.
"""

from collections import Counter

_RESERVATION_S = 2.0
"""A waiting request comes back twice a second and renews it. It lapses if that has found room on another worker."""


class AdapterRoom:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._by_slot: dict[int, str] = {}
        self._users = Counter[str]()
        self._wanted = self._closing = ""
        self._reserved_until = 0.0

    def in_use(self, digest: str) -> bool:
        return digest in self._users

    def take(self, slot: int, digest: str, now: float, *, reserves: bool, urgent: bool) -> bool:
        """Whether the request in a slot may use the adapter. An `urgent` one passes a reservation."""
        if self._by_slot.get(slot) == digest:
            return True
        self.release(slot)
        if now >= self._reserved_until:
            self._wanted = self._closing = ""
        held_back = bool(self._wanted) and digest != self._wanted and not urgent
        if self.in_use(digest):
            fits = not (held_back and digest == self._closing)
        else:
            fits = len(self._users) + held_back < self._limit
        if fits:
            self._by_slot[slot] = digest
            self._users[digest] += 1
            if digest == self._wanted:
                self._reserved_until = 0.0
        elif reserves and self._wanted in ("", digest):
            self._wanted, self._reserved_until = digest, now + _RESERVATION_S
            if not self.in_use(self._closing):
                self._closing = min(self._users, key=self._users.__getitem__)
        return fits

    def release(self, slot: int) -> None:
        if digest := self._by_slot.pop(slot, None):
            self._users -= Counter([digest])
