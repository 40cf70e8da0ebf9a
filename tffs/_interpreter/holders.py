"""Finds what holds a file object: the wrappers around it, and calls that ended in an exception."""

import gc
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from tffs._interpreter.frames import has_returned

_NOT_OWNERS = (FrameType, FunctionType, ModuleType)


class Holders:
    """The references of some `objects`, by the `id` of what they refer to."""

    def __init__(self, objects: list[Any]) -> None:
        kinds = {kind for kind in set(map(type, objects)) if {"write", "close"} <= set(dir(kind))}
        self._files: dict[int, list[Any]] = defaultdict(list)
        for file in (each for each in objects if type(each) in kinds):
            for part in _parts_of([file]):
                self._files[id(part)].append(file)
        # The collector knows a frame only once its call has ended.
        failed = [each for each in objects if type(each) is FrameType and not has_returned(each)]
        variables = gc.get_referents(*failed)
        self._failed_variables = set(map(id, variables))
        self._failed_attributes = set(map(id, _parts_of(variables)))

    def wrappers_of(self, file: object) -> list[Any]:
        """The writable file objects around `file`, outermost first."""
        return list(self._wrappers_of(file, {id(file)}))

    def is_in_failed_call(self, file: object, *, indirectly: bool = False) -> bool:
        """Whether a variable of such a call is `file` or its wrapper, or else an owner of one."""
        found = self._failed_attributes if indirectly else self._failed_variables
        return any(id(each) in found for each in [file, *self.wrappers_of(file)])

    def _wrappers_of(self, file: object, seen: set[int]) -> Iterator[Any]:
        for wrapper in self._files.get(id(file), ()):
            if id(wrapper) not in seen:
                seen.add(id(wrapper))
                yield from self._wrappers_of(wrapper, seen)
                yield wrapper


def _parts_of(objects: list[Any]) -> list[Any]:
    """Their items and attributes. A function's globals are not its own."""
    parts = gc.get_referents(*(each for each in objects if type(each) not in _NOT_OWNERS))
    return parts + gc.get_referents(*(each for each in parts if type(each) is dict))
