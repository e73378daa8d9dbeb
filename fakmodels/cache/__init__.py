"""What a model remembers of the tokens before: attention's keys and values, and recurrent states.

cache      the rows, each of which holds one text, and the one place that counts their tokens
batch      what the layers are told of one pass
pool       the pages of all layers with the same window, and each row's list of them
pages      the allocator: who uses a page, and which tokens it holds
prefixes   finding the longest start of a text that need not be computed again
keys       one attention layer's part of a pool
recurrent  one recurrent layer's states, and snapshots of them
"""

from .batch import Batch
from .cache import Cache, Row, Run

__all__ = ["Batch", "Cache", "Row", "Run"]
