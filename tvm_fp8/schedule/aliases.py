"""The second names of config fields. Programs may use either, and tuning records hold the alias."""

import functools
import operator
from typing import Any, TypeVar

FIELDS = {"waves": "m_repeats", "wide": "n_repeats"}  # by alias
ALIASES = {field: alias for alias, field in FIELDS.items()}

T = TypeVar("T")


def with_aliases(config: type[T]) -> type[T]:
    """Lets a dataclass take each alias as a keyword, and give it as an attribute."""
    init = config.__init__

    @functools.wraps(init)
    def aliased(self: Any, *args: Any, **kwargs: Any) -> None:
        if not FIELDS.keys().isdisjoint(kwargs):  # `dataclasses.replace` passes the field too: the alias wins
            given = {FIELDS[alias]: kwargs.pop(alias) for alias in FIELDS if alias in kwargs}
            kwargs |= given
        init(self, *args, **kwargs)

    config.__init__ = aliased  # type: ignore[method-assign]
    for alias, field in FIELDS.items():
        setattr(config, alias, property(operator.attrgetter(field)))
    return config
