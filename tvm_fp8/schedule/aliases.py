"""Lets a config take two of its fields by the names that the source and the docs use.

The fields themselves keep their first names, which `asdict`, pickles and tuning records hold.
"""

import functools
from typing import Any, TypeVar

_FIELDS = {"m_repeats": "waves", "n_repeats": "wide"}

T = TypeVar("T")


def with_aliases(config: type[T]) -> type[T]:
    init = config.__init__

    @functools.wraps(init)
    def aliased(self: Any, *args: Any, **kwargs: Any) -> None:
        for alias in (
            _FIELDS.keys() & kwargs.keys()
        ):  # `dataclasses.replace` passes the field too: the alias wins
            kwargs[_FIELDS[alias]] = kwargs.pop(alias)
        init(self, *args, **kwargs)

    config.__init__ = aliased  # type: ignore[method-assign]
    return config
