"""An unpickler that imports and runs nothing.

`pickle.Unpickler` is not enough even with `find_class` replaced: a few bytes make it allocate
gigabytes for its memo or overflow the C stack, and BUILD sets attributes on any object. So
`pickletools` splits the opcodes, and this small machine gives them their meaning.
"""

import pickletools
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Protocol

from tffs.checkpoints.state.references import hashable
from tffs.checkpoints.state.stored import Placeholder
from tffs.formats.errors import Damaged

MAX_OPERATIONS = 20_000_000  # About 600,000 tensors.
_LARGEST_KEY = 256  # Values in one key, as hashing a nest of tuples recurses and can take forever.

Builders = Mapping[str, Callable[..., Any]]
"""The function that runs when the pickle calls each "module.name"."""


class PickleSource(Protocol):
    def read(self, length: int, /) -> bytes: ...

    def readline(self) -> bytes: ...

    def tell(self) -> int: ...


@dataclass(frozen=True, slots=True)
class GlobalName:
    """A class, function or constant that the pickle names."""

    name: str


class Unfinished(Placeholder):
    """An object that is replaced by `finish(state)` once the pickle gives its state."""

    __slots__ = ("finish", "memo_keys")

    def __init__(self, name: str, finish: Callable[[Any], Any]) -> None:
        super().__init__(name)
        self.finish = finish
        self.memo_keys: list[int] = []


def unpickle(
    stream: PickleSource,
    builders: Builders | None = None,
    load_persistent: Callable[[Any], Any] | None = None,
    load_global: Callable[[str], Any] = GlobalName,
) -> Any:
    """Read one pickle. `stream.read` must allocate no more than the stream holds."""
    builders = {**_PLAIN_BUILDERS, **(builders or {})}
    machine = _PickleMachine(stream, builders, load_persistent, load_global)
    try:
        return machine.run()
    except Damaged:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, AttributeError, Warning) as error:
        raise Damaged(f"The pickle is damaged or truncated: {error!s:.200}") from None


def as_bytes(value: Any) -> bytes:
    """Bytes, also from a Python 2 string that happened to be valid text."""
    if isinstance(value, str):
        return value.encode()
    if not isinstance(value, bytes | bytearray):
        raise TypeError(f"expected bytes, not {type(value).__name__}")
    return bytes(value)


def _key(value: Any) -> Any:
    if type(value) is str:
        return value
    pending = [value]
    for _ in range(_LARGEST_KEY):
        item = pending.pop()
        if type(item) in (tuple, frozenset):
            pending.extend(item if len(item) < _LARGEST_KEY else [None] * _LARGEST_KEY)
        elif type(item) is int and item.bit_length() > 1024:
            break
        if not pending:
            return hashable(value)
    raise Damaged("A key is too large or nested too deeply")


def _sequence(value: Any) -> Any:
    if type(value) not in (list, tuple):
        raise TypeError(f"expected a list, not {type(value).__name__}")
    return value


def _pairs(items: Any) -> dict[Any, Any]:
    pairs = items.items() if isinstance(items, dict) else map(_sequence, _sequence(items))
    return {_key(key): value for key, value in pairs}


def _encode(text: Any, encoding: Any = "utf-8") -> bytes:
    if type(text) is not str or encoding not in ("latin1", "latin-1", "utf-8"):
        raise ValueError("bytes are in an unknown encoding")
    return text.encode(encoding)


def _new_bytes(data: Any = b"", *encoding: Any) -> bytes:
    return _encode(data, *encoding) if encoding else as_bytes(data)


def _reconstruct(kind: GlobalName, base: Any, value: Any) -> Any:
    if kind.name == "argparse.Namespace":
        return Namespace()
    return Placeholder(kind.name, () if value is None else (value,))


def _new_defaultdict(factory: Any = None) -> dict[Any, Any]:
    known = _FACTORIES.get(_name_of(factory)) if type(factory) is GlobalName else None
    return defaultdict(known) if known else {}


def _new_path(kind: Callable[..., Any], *parts: Any) -> Any:
    if any(type(part) is not str for part in parts):
        raise TypeError("a part of a path is not text")
    return kind(*parts)


_FACTORIES: dict[str, Any] = {
    "builtins.long": int,  # Protocol 2 has Python 2's names.
    "builtins.unicode": str,
    **{f"builtins.{kind.__name__}": kind for kind in (int, float, bool, str, list, dict, set)},
}
_PATHS = {
    "PosixPath": Path,
    "PurePosixPath": PurePosixPath,
    "WindowsPath": PureWindowsPath,
    "PureWindowsPath": PureWindowsPath,
}
_PLAIN_BUILDERS: Builders = {
    "argparse.Namespace": lambda: Namespace(),
    **{f"pathlib.{name}": partial(_new_path, kind) for name, kind in _PATHS.items()},
    "collections.OrderedDict": lambda items=(): OrderedDict(_pairs(items)),
    "collections.Counter": lambda items=(): Counter(_pairs(items)),
    "collections.defaultdict": _new_defaultdict,
    "builtins.set": lambda items=(): set(map(_key, _sequence(items))),
    "builtins.frozenset": lambda items=(): frozenset(map(_key, _sequence(items))),
    "builtins.complex": lambda real, imaginary: complex(real, imaginary),
    "builtins.bytes": _new_bytes,
    "builtins.bytearray": lambda *args: bytearray(_new_bytes(*args)),
    "_codecs.encode": _encode,
    "copyreg._reconstructor": _reconstruct,
    "dill._dill._load_type": lambda name: GlobalName("builtins." + name),
}
# These take a callable, its arguments and a state, and do what REDUCE and BUILD would.
_REDUCERS = ("dill._dill._create_array", "jax._src.array._reconstruct_array")
_RENAMED_MODULES = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "dill.dill": "dill._dill",
    "pathlib._local": "pathlib",
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_SET": set}
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_COPIED = (str, bytes, bytearray, list, tuple, dict)


class _PickleMachine:
    def __init__(
        self,
        stream: PickleSource,
        builders: Builders,
        load_persistent: Callable[[Any], Any] | None,
        load_global: Callable[[str], Any],
    ) -> None:
        self._load_global = load_global
        self._stream = stream
        self._builders = builders
        self._load_persistent = load_persistent
        self._stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._copied = 0

    def run(self) -> Any:
        source: Any = _WithoutTell(self._stream)
        for count, (opcode, argument, _) in enumerate(pickletools.genops(source)):
            name = opcode.name
            if name in _LITERALS:
                self._stack.append(argument)
            else:
                self._step(name, argument)
            if count == MAX_OPERATIONS:
                raise Damaged(f"The pickle has over {MAX_OPERATIONS} operations")
        return self._stack.pop()

    def _step(self, name: str, argument: Any) -> None:
        stack = self._stack
        match name:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                key = len(self._memo) if argument is None else argument
                if not 0 <= key < 1 << 32:
                    raise ValueError("a memo index is out of range")
                top = self._memo[key] = stack[-1]
                if type(top) is Unfinished:
                    top.memo_keys.append(key)
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case "MARK":
                self._outer_stacks.append(stack)
                self._stack = []
            case "TUPLE":
                self._close_mark().append(tuple(stack))
            case "REDUCE" | "NEWOBJ":
                arguments = stack.pop()
                if type(stack[-1]) is GlobalName and stack[-1].name in _REDUCERS:
                    function, arguments, state, *_ = _sequence(arguments)
                    stack[-1] = self._build(self._call(function, arguments), state)
                else:
                    stack[-1] = self._call(stack[-1], arguments)
            case _ if name in _TUPLE_SIZES:
                stack.append(tuple([stack.pop() for _ in range(_TUPLE_SIZES[name])][::-1]))
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if name in _EMPTY:
                stack.append(_EMPTY[name]())
            case "BINPERSID" if self._load_persistent is not None:
                stack[-1] = self._load_persistent(stack[-1])
            case "SETITEM":
                value, key = stack.pop(), stack.pop()
                _set_items(stack[-1], [key, value])
            case "SETITEMS":
                _set_items(self._close_mark()[-1], stack)
            case "APPEND":
                value = stack.pop()
                _append(stack[-1], [value])
            case "APPENDS" | "ADDITEMS":
                _append(self._close_mark()[-1], stack)
            case "BUILD":
                state = stack.pop()
                stack[-1] = self._build(stack[-1], state)
            case "GLOBAL":
                stack.append(self._name(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                attribute = stack.pop()
                stack[-1] = self._name(stack[-1], attribute)
            case _:
                self._rare_step(name, argument)

    def _rare_step(self, name: str, argument: Any) -> None:
        stack = self._stack
        match name:
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":  # Python 2's: text or bytes.
                data = argument.encode("latin-1")
                try:
                    stack.append(data.decode())
                except UnicodeDecodeError:
                    stack.append(data)
            case "LIST":
                self._close_mark().append(stack)
            case "DICT":
                self._close_mark().append({})
                _set_items(self._stack[-1], stack)
            case "FROZENSET":
                self._close_mark().append(frozenset(map(_key, stack)))
            case "NEWOBJ_EX":
                keywords, arguments = stack.pop(), stack.pop()
                stack[-1] = Placeholder(_name_of(stack[-1]), (arguments, keywords))
            case "INST":
                kind = self._name(*argument.split(" ", 1))
                self._close_mark().append(self._call(kind, tuple(stack)))
            case "OBJ":
                self._close_mark().append(self._call(stack[0], tuple(stack[1:])))
            case "POP" if stack:
                match stack.pop():  # A call that is made only for its effect, as a state setter is.
                    case Placeholder(args=(Placeholder() as target, *given)):
                        self._charge((given,))
                        target.elements += given
            case "POP" | "POP_MARK":
                self._close_mark()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _:
                raise ValueError(f"the opcode {name} has no place here")

    def _close_mark(self) -> list[Any]:
        self._stack = self._outer_stacks.pop()
        return self._stack

    def _name(self, module: Any, attribute: Any) -> Any:
        if type(module) is not str or type(attribute) is not str or len(module + attribute) > 1000:
            raise TypeError("a global's name is not short text")
        return self._load_global(f"{_RENAMED_MODULES.get(module, module)}.{attribute}")

    def _call(self, function: Any, arguments: Any) -> Any:
        if type(arguments) is not tuple:
            raise TypeError("a call's arguments are not a tuple")
        builder = self._builders.get(function.name) if type(function) is GlobalName else None
        if builder is None:
            return Placeholder(_name_of(function), arguments)
        self._charge(arguments)
        return builder(*arguments)

    def _build(self, target: Any, state: Any) -> Any:
        if type(target) is Unfinished:
            self._charge(_sequence(state))
            result = target.finish(state)
            while target.memo_keys:
                self._memo[target.memo_keys.pop()] = result
            return result
        if type(target) is Placeholder:
            target.state = state
        elif type(target) is Namespace:
            self._charge((state,))
            if any(type(name) is not str for name in state):
                raise TypeError("the name of an attribute is not text")
            vars(target).update(state)
        elif type(target) is OrderedDict and type(state) is dict and "_metadata" in state:
            vars(target)["_metadata"] = state["_metadata"]
        return target

    def _charge(self, arguments: tuple[Any, ...]) -> None:
        """Builders copy their arguments, so one value used again and again could fill memory."""
        self._copied += sum(len(item) if isinstance(item, _COPIED) else 1 for item in arguments)
        if self._copied > 8 * self._stream.tell() + (1 << 20):
            raise Damaged("A pickle bomb: it builds far more data than it holds")


class _WithoutTell:
    """Hides `tell`, which `genops` would call for every opcode."""

    def __init__(self, stream: PickleSource) -> None:
        self.read, self.readline = stream.read, stream.readline


def _name_of(function: Any) -> str:
    return function.name if isinstance(function, GlobalName | Placeholder) else "an unknown object"


def _set_items(target: Any, flat: list[Any]) -> None:
    mapping = target.items if isinstance(target, Placeholder) else target
    if not isinstance(mapping, dict):
        raise TypeError(f"items are set on a {type(target).__name__}")
    for key, value in zip(flat[::2], flat[1::2], strict=True):
        mapping[_key(key)] = value


def _append(target: Any, values: list[Any]) -> None:
    if isinstance(target, Placeholder):
        target.elements += values
    elif type(target) is list:
        target += values
    elif type(target) is set:
        target.update(map(_key, values))
    else:
        raise TypeError(f"values are added to a {type(target).__name__}")
