"""A file's bytes as tensors, mapped rather than read."""

import functools
import mmap
import weakref
from pathlib import Path

import torch
from torch import Tensor


class MappedFile:
    """Its mappings are private: writing to a tensor never changes the file.

    Windows sets memory aside for all of a private mapping, so the whole file is mapped only if a `view` is taken.
    """

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)

    def read(self, start: int, count: int) -> bytes:
        """A few bytes, which map no page."""
        self._file.seek(start)
        return self._file.read(count)

    def view(self, start: int, stop: int) -> Tensor:
        """Bytes to keep. All views share one mapping, since each mapping holds a file descriptor."""
        return torch.frombuffer(self._whole, dtype=torch.uint8, offset=start, count=stop - start)

    def window(self, start: int, stop: int) -> Tensor:
        """Bytes to use and drop. Their pages are given back when the tensor goes."""
        skipped = start % mmap.ALLOCATIONGRANULARITY
        first = start - skipped
        mapping = mmap.mmap(self._file.fileno(), stop - first, offset=first, access=mmap.ACCESS_COPY)
        return torch.frombuffer(mapping, dtype=torch.uint8, offset=skipped)

    def release(self) -> None:
        """Give back the pages of all views, as a read maps its neighbours too. Only while none has been written to."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self._whole.madvise(mmap.MADV_DONTNEED)

    @functools.cached_property
    def _whole(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
