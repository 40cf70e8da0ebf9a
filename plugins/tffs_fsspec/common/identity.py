"""What the caches know a store and its files by: the same in every process, and no secret."""

import hashlib
import os
import pickle
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from tffs.errors import hide_secrets, secrets_of

# By `id`. A forked child must agree with its parent, though an object has changed meanwhile.
_object_digests: dict[int, str] = {}
_kept_alive: list[object] = []


def store_identity(options: Mapping[str, Any], *, objects_hold_files: bool) -> str:
    """Options can name another endpoint or user.

    An object among them may be the store itself, as an open archive is. If that cannot be, it is a
    credential or a setting, and the store still confirms each version.
    """
    describe = _object_digest if objects_hold_files else _repr_without_address
    return _digest(repr(_plain(options, describe)))


def without_secrets(url: str) -> str:
    """URLs that differ only in a secret stay different, since they may name different files."""
    if not ("?" in url or "@" in url):
        return url
    hidden = hide_secrets(url)
    for secret in secrets_of(url):
        hidden = re.sub(r"\*\*\*(?=@|$)", f"***{_digest(secret)}", hidden, count=1)
    return hidden


def _plain(value: Any, describe: Callable[[object], str]) -> object:
    if isinstance(value, Mapping):
        return sorted(((key, _plain(item, describe)) for key, item in value.items()), key=repr)
    if isinstance(value, list | tuple | set | frozenset):
        items = [_plain(item, describe) for item in value]
        return items if isinstance(value, list | tuple) else sorted(items, key=repr)
    if value is None or isinstance(value, str | bytes | int | float | os.PathLike):
        return value
    return describe(value)


def _repr_without_address(value: object) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _object_digest(value: object) -> str:
    key = id(value)
    if key not in _object_digests:
        try:
            state = pickle.dumps(value)
        except Exception:  # Nothing shows what it holds, so it equals no other object.
            state = os.urandom(16)
        _object_digests.setdefault(key, hashlib.sha256(state).hexdigest())
        try:
            weakref.finalize(value, _object_digests.pop, key, None).atexit = False
        except TypeError:
            _kept_alive.append(value)  # So that no other object gets its `id`.
    return _object_digests[key]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
