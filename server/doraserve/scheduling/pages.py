"""KV pages: who holds them, and which token prefixes they remember."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable

from doraserve.scheduling.sequence import Sequence


class PagePool:
    """A page is free, held by sequences, or idle: held by none, but still in the prefix index.

    A full page is indexed by a hash of its namespace and of every token up to its end. Only full
    pages are shared, so a page that is being written has one holder. Without `shares`, none
    is indexed: pages do not hold all that a model with recurrent layers knows of a prefix.
    """

    def __init__(self, pages: int, page_size: int, shares: bool = True) -> None:
        self.size = pages
        self.page_size = page_size
        self._shares = shares
        self._untouched = 0  # Pages from here on were never used, and have cost no memory yet.
        self._free: list[int] = []
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    def admit(self, sequence: Sequence, reusable: int, reserve: int) -> bool:
        """Give pages for all known tokens, if that leaves `reserve` others.

        Up to `reusable` tokens come from the index, and count as computed.
        """
        keys, hits = list[bytes](), list[int]()
        while (len(keys) + 1) * self.page_size <= reusable:
            key = self._next_key(sequence, keys)
            if key not in self._page_of:
                break
            keys.append(key)
            hits.append(self._page_of[key])
        already_held = sum(page in self._holders for page in hits)
        if self._pages_for(sequence) - already_held + reserve > self.size - self.held:
            return False
        for page in hits:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
        sequence.pages, sequence.page_keys = array("q", hits), keys
        sequence.computed = len(hits) * self.page_size
        return self.grow(sequence)

    def grow(self, sequence: Sequence) -> bool:
        """Add pages until all known tokens fit, if there are enough."""
        missing = self._pages_for(sequence) - len(sequence.pages)
        if missing > self.size - self.held:
            return False
        for _ in range(missing):
            page = self._take()
            self._holders[page] = 1
            sequence.pages.append(page)
        return True

    def publish(self, sequence: Sequence, computed: int) -> None:
        """Index the pages that the first `computed` tokens fill."""
        if not self._shares:
            return
        for page in sequence.pages[len(sequence.page_keys) : computed // self.page_size]:
            key = self._next_key(sequence, sequence.page_keys)
            sequence.page_keys.append(key)
            if key not in self._page_of:
                self._page_of[key], self._key_of[page] = page, key

    def release(self, sequence: Sequence) -> None:
        # Last page first, so that the end of a prefix is evicted before its start.
        for page in reversed(sequence.pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)
        sequence.forget()

    def check(self, sequences: Iterable[Sequence]) -> None:
        """Raise unless every page is in exactly one state, and held by exactly `sequences`."""
        holders: dict[int, int] = {}
        for sequence in sequences:
            for page in sequence.pages:
                holders[page] = holders.get(page, 0) + 1
        if holders != self._holders:
            raise RuntimeError("pages are leaked, or held without being counted")
        if sorted([*holders, *self._idle, *self._free]) != list(range(self._untouched)):
            raise RuntimeError("a page is in two states, or in none")
        if any(count > 1 and page not in self._key_of for page, count in holders.items()):
            raise RuntimeError("a page is shared without being indexed")

    def _take(self) -> int:
        if self._free:
            return self._free.pop()
        if self._untouched < self.size:
            self._untouched += 1
            return self._untouched - 1
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page

    def _pages_for(self, sequence: Sequence) -> int:
        return -(-sequence.known // self.page_size)

    def _next_key(self, sequence: Sequence, keys: list[bytes]) -> bytes:
        start = len(keys) * self.page_size
        tokens = array("q", sequence.tokens[start : start + self.page_size])
        root = b"long" if sequence.is_long else b"root"
        before = b"page" + keys[-1] if keys else root + sequence.namespace
        return hashlib.sha256(before + tokens.tobytes()).digest()
