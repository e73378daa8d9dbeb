"""How many experts a router chooses, and from which."""

from typing import NamedTuple


class Selection(NamedTuple):
    """The best k experts of the best `kept_groups`, out of `groups` of neighbours."""

    k: int
    groups: int = 1
    kept_groups: int = 1

    def check(self, experts: int) -> None:
        k, groups, kept = self
        if not (isinstance(groups, int) and isinstance(kept, int) and 1 <= kept <= groups):
            raise ValueError(f"the kept groups must be a whole number from 1 to the {groups} groups, not {kept}")
        if groups > 1 and (experts % groups or experts < 2 * groups):
            raise ValueError(f"{experts} experts do not make {groups} equal groups of two or more")
        most = experts // groups * kept
        if not isinstance(k, int) or not 1 <= k <= most:
            raise ValueError(f"k must be a whole number from 1 to the {most} experts to choose from, not {k}")
