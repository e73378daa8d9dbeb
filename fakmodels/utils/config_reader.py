"""Settings that other tools write, read key by key. Only the keys that are asked for are checked."""

from collections.abc import Mapping
from typing import Annotated, Any

from .validation import Count, MustBe, validated

REQUIRED: Any = object()
# JSON has one kind of number, so 64.0 is an int and 64 a float. A string or a boolean is neither.
_NUMBER = {"allow_inf_nan": False, "gt": -(2**63), "lt": 2**63}
_KINDS = {
    int: Annotated[float, MustBe("of type int", multiple_of=1, **_NUMBER)],
    float: Annotated[float, MustBe("of type float", **_NUMBER)],
    bool: Annotated[bool, MustBe("of type bool")],
    str: Annotated[str, MustBe("of type str")],
    list: Annotated[list, MustBe("of type list")],
    dict: Annotated[dict, MustBe("of type dict")],
}


class ConfigReader:
    """`values`, over `defaults` for absent keys. Errors name a key with `within` before it."""

    def __init__(self, values: Mapping[str, Any], within: str = "") -> None:
        self.values = values
        self.within = within
        self.defaults: dict[str, Any] = {}
        self.asked: set[str] = set()

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        """The value, which must be a `kind`. If it is null, or absent here and in `defaults`, then `default`."""
        self.asked.add(key)
        value = self.values.get(key, self.defaults.get(key))
        if value is None:
            if default is REQUIRED:
                raise ValueError(f"{self.within}{key} is missing")
            return default
        checked = validated(_KINDS.get(kind, kind), value, self.within + key, strict=True)
        return int(value) if kind is int else checked

    def size(self, key: str, default: Any = REQUIRED) -> Any:
        """A positive whole number."""
        value = self.get(key, int, default)
        return None if value is None else validated(Count, value, self.within + key)

    def table(self, key: str) -> "ConfigReader":
        """The settings nested under a key, which may be absent."""
        return ConfigReader(self.get(key, dict, {}), f"{self.within}{key}.")

    def require(self, implemented: Mapping[str, Any]) -> None:
        """Refuse any of these keys that is set to another value."""
        for key, wanted in implemented.items():
            value = self.get(key, type(wanted), wanted)
            if value != wanted:
                raise ValueError(f"unsupported setting {self.within}{key} = {value}")

    def unread(self) -> list[str]:
        """The keys that are set, and that nothing has asked for."""
        return [key for key, value in self.values.items() if key not in self.asked and value is not None]
