"""The allocator of a pool's pages. It deals in page numbers, and knows nothing of tensors.

A page holds the keys and values of 16 neighbouring tokens. Texts that start alike use the same pages, so each page
counts its users. A page that is labelled with its tokens, and with a hash of all the tokens before them, can be found
again. When its last user lets go it stays as it is, until a page is needed and no free one is left.
"""

import heapq
from collections import OrderedDict
from itertools import islice

PAGE = 16  # tokens
Tokens = tuple[int, ...]
_MOST_COMPARED = 64  # of the pages that follow one prefix, when none has just the tokens wanted


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Allocator:
    def __init__(self) -> None:
        self.touched = 0  # no page from this one on has been written
        self._users: list[int] = []
        self._free: list[int] = []  # a heap, so that a lone text gets neighbouring pages
        self._passed: OrderedDict[int, None] = OrderedDict()  # labelled pages that a sliding window has left behind
        self._idle: OrderedDict[int, None] = OrderedDict()  # other labelled pages with no user, the oldest first
        self._labels: dict[int, tuple[bytes, Tokens]] = {}
        self._following: dict[bytes, dict[Tokens, int]] = {}  # by the hash of a prefix, the pages that go on from it

    @property
    def size(self) -> int:
        return len(self._users)

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def available(self) -> int:
        """Free pages, and those that are kept only in case their tokens come again."""
        return len(self._free) + len(self._passed) + len(self._idle)

    @property
    def in_use(self) -> int:
        return self.size - self.available

    def grow(self, size: int) -> None:
        self._free += range(self.size, size)  # all larger than the others, so it is still a heap
        self._users += [0] * (size - self.size)

    def take(self) -> int:
        """One of the available pages, with one user."""
        if self._free:
            page = heapq.heappop(self._free)
            self.touched = max(self.touched, page + 1)
        else:
            page, _ = (self._passed or self._idle).popitem(last=False)
            self._drop_label(page)
        self._users[page] = 1
        return page

    def share(self, page: int) -> None:
        self._passed.pop(page, None)
        self._idle.pop(page, None)
        self._users[page] += 1

    def release(self, page: int, *, is_passed: bool = False) -> None:
        self._users[page] -= 1
        if self._users[page]:
            return
        if page in self._labels:
            (self._passed if is_passed else self._idle)[page] = None
        else:
            heapq.heappush(self._free, page)

    def label(self, page: int, prefix: bytes, tokens: Tokens) -> None:
        """Say that a page in use starts with these tokens. Its user may add more, but must not change those."""
        if tokens not in self._following.get(prefix, ()):
            self._drop_label(page)
            self._labels[page] = prefix, tokens
            self._following.setdefault(prefix, {})[tokens] = page

    def find(self, prefix: bytes, tokens: Tokens) -> tuple[int, int]:
        """The page after this prefix that starts with the most of these tokens, and how many that is."""
        following = self._following.get(prefix, {})
        if tokens in following:
            return following[tokens], len(tokens)
        latest = islice(reversed(following.items()), _MOST_COMPARED)
        matches = [(_alike(held, tokens), page) for held, page in latest if held[0] == tokens[0]]
        count, page = max(matches, default=(0, 0))
        return page, count

    def forget(self, page: int) -> None:
        """Nobody will find this page again."""
        self._drop_label(page)
        for unused in (self._passed, self._idle):
            if page in unused:
                del unused[page]
                heapq.heappush(self._free, page)

    def forget_all(self) -> None:
        for page in list(self._labels):
            self.forget(page)

    def _drop_label(self, page: int) -> None:
        if page in self._labels:
            prefix, tokens = self._labels.pop(page)
            del self._following[prefix][tokens]
            if not self._following[prefix]:
                del self._following[prefix]


def _alike(first: Tokens, second: Tokens) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
