"""What a model remembers of the tokens before: attention's keys and values, and recurrent states."""

from .cache import Cache
from .keys import Placement

__all__ = ["Cache", "Placement"]
