"""How values pass between the processes of a cluster, which run two versions of the code during a restart.

Plain pickle restores a dataclass with exactly the fields that its writer had. This module also gives it the defaults of
the fields that only its reader has. Whoever can write these bytes already controls the cluster through Ray.
"""

import dataclasses
import io
import pickle
from typing import Any, TypeVar

from baton.errors import StartupError
from baton.transport.members import UPGRADE_ADVICE

T = TypeVar("T")


def encode(value: object) -> bytes:
    buffer = io.BytesIO()
    _FieldPickler(buffer, protocol=5).dump(value)
    return buffer.getvalue()


def decode(data: bytes, kind: type[T]) -> T:
    value = pickle.loads(data)
    assert isinstance(value, kind)
    return value


class Encoded:
    """Wraps a value that some other pickler will send, such as Ray's. The receiver gets the value itself."""

    def __init__(self, value: object) -> None:
        self._data = encode(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


class _FieldPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__"):
            return object.__new__, (type(value),), vars(value), None, None, _restore_fields
        return NotImplemented


def _restore_fields(value: Any, written: dict[str, Any]) -> None:
    attributes = vars(value)  # a frozen dataclass refuses `setattr`
    attributes.update(written)
    for field in dataclasses.fields(value):
        if field.name in written:
            continue
        if field.default is not dataclasses.MISSING:
            attributes[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            attributes[field.name] = field.default_factory()
        else:
            name = f"{type(value).__name__}.{field.name}"
            raise StartupError(f"the running cluster has no value for {name}, so {UPGRADE_ADVICE}")
