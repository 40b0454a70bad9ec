"""The user's options as parts on the host see them."""

from typing import Any

from ml_collections import ConfigDict

_ALL = "*"


class WatchedOptions(ConfigDict):
    """Notes which options are read, so that a sweep can share a warm start among runs that differ in others."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        object.__setattr__(self, "_read", set())
        super().__init__(*arguments, **keywords)
        self._read.clear()

    def names_read(self) -> set[str]:
        """Returns the first parts of the names. "*" stands for all, if something has gone through them."""
        return set(self._read)

    def __getitem__(self, name: str) -> Any:
        self._read.add(name.partition(".")[0])
        return super().__getitem__(name)

    def __contains__(self, name: str) -> bool:
        self._read.add(name)
        return super().__contains__(name)

    def __getattribute__(self, name: str) -> Any:
        if name in ("items", "iteritems", "keys", "values", "to_dict", "to_json", "__reduce_ex__"):
            object.__getattribute__(self, "_read").add(_ALL)
        return super().__getattribute__(name)
