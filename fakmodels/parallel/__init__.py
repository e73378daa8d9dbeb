"""Tensor parallelism: one model's weights, divided among processes that take each step together.

splitting.py  which part of each module a process holds, and where the parts are summed
processes.py  starting the processes, and ending them all if one fails
lockstep.py   an engine in each process, which all take the same steps
"""

from .lockstep import Follower, Leader
from .processes import Link, Member, Team
from .splitting import load_share

__all__ = ["Follower", "Leader", "Link", "Member", "Team", "load_share"]
