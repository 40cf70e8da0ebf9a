"""The `.metadata` of a torch.distributed.checkpoint folder: a pickle that locates each item."""

import io
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tffs.checkpoints.formats.shard_index import stays_inside
from tffs.checkpoints.formats.torch.unpickler import GlobalName, unpickle
from tffs.checkpoints.state.stored import Placeholder
from tffs.checkpoints.state.walk import MAX_DEPTH, Keys, children
from tffs.formats.arrays import Box, Shape, are_counts, checked_shape
from tffs.formats.errors import Damaged, Refused

METADATA = ".metadata"
RANK_METADATA = re.compile(r"__([0-9]+)\.metadata")  # From a save with no collectives.
MODULE = b"torch.distributed.checkpoint.metadata"
SHARED_ID = "tffs-"  # Starts a `save_id` that all the ranks of such a save have.
SUFFIX = ".distcp"
DATA_FILE = re.compile(r"__([0-9]+)_.*\.distcp")

# An empty dict in a list is not saved, and leaves a gap.
_MOST_GAPS = 1000


@dataclass(frozen=True, slots=True)
class DcpItem:
    """Where a chunk of a tensor lies, or a value that is no tensor."""

    file: str
    offset: int
    length: int
    is_compressed: bool


@dataclass(frozen=True, slots=True)
class DcpTensor:
    dtype: str
    shape: Shape
    chunks: dict[Box, DcpItem]


Content = DcpTensor | DcpItem


@dataclass(slots=True)
class DcpMetadata:
    contents: dict[str, Content] = field(default_factory=dict)
    keys: dict[str, Keys] = field(default_factory=dict)
    """The place of each name in the nested state."""
    save_id: object = None


def parse(data: bytes) -> DcpMetadata:
    document = unpickle(io.BytesIO(data), {"torch.Size": lambda sizes: checked_shape(sizes, "it")})
    match _attributes(document):
        case {"state_dict_metadata": dict(described), "storage_data": dict(stored), **rest}:
            places = rest.get("planner_data")
        case _:
            raise Damaged("This is not the metadata of a finished torch.distributed.checkpoint")
    items = {_index(index): item_of(_attributes(info)) for index, info in stored.items()}
    metadata = DcpMetadata(save_id=_attributes(rest.get("storage_meta")).get("save_id"))
    for name, description in described.items():
        if type(name) is not str:
            raise Damaged("A name in the metadata is not text")
        metadata.contents[name] = _content(name, _attributes(description), items)
        keys: Any = places.get(name) if isinstance(places, dict) else None
        is_place = type(keys) is tuple and 0 < len(keys) <= MAX_DEPTH
        metadata.keys[name] = keys if is_place and {*map(type, keys)} <= {str, int} else (name,)
    return metadata


def item_of(info: dict[str, Any]) -> DcpItem:
    """From the attributes of one of torch's `storage_data` values."""
    file, offset, length = (info.get(name) for name in ("relative_path", "offset", "length"))
    if type(file) is not str or not stays_inside(file) or not are_counts([offset, length]):
        raise Damaged("The metadata puts an item at a bad offset, or outside its folder")
    match info.get("transform_descriptors"):
        case None | []:
            return DcpItem(file, info["offset"], info["length"], False)
        case [str(name)] if name.startswith("stream.zstd/1"):
            return DcpItem(file, info["offset"], info["length"], True)
        case [str(name), *_]:
            raise Refused(f"It was written through the extension {name!r:.100}, or several")
    raise Damaged("The metadata has a bad list of extensions")


def check_one_save(save_ids: Iterable[object]) -> None:
    """Raise if the ranks' metadata is from several saves. Only our writer's ids can show that."""
    shared = {each if type(each) is str and each.startswith(SHARED_ID) else "" for each in save_ids}
    if len(shared) > 1:
        raise Damaged(
            "Its ranks are from different saves, as one did not finish. Use another folder"
        )


def items_of(content: Content) -> list[DcpItem]:
    return [content] if isinstance(content, DcpItem) else list(content.chunks.values())


def metadata_name(rank: int | None) -> str:
    return METADATA if rank is None else f"__{rank}{METADATA}"


class _Level(dict[str | int, Any]):
    """A dict or list of the nesting, as opposed to one that was saved whole."""


def nest(values: Iterable[tuple[Keys, Any]]) -> Any:
    """The state as torch nests it: an int among the keys is an index in a list."""
    top = _Level()
    for (*outer, last), value in values:
        level = top
        for key in outer:
            level = level.setdefault(key, _Level())
            if type(level) is not _Level:
                break
        if type(level) is not _Level or last in level:
            raise Damaged(f"The metadata puts two values at {[*outer, last]!r:.200}")
        level[last] = value
    return _plain(top)


def _plain(value: Any) -> Any:
    if type(value) is not _Level:
        return value
    items: dict[Any, Any] = {key: _plain(item) for key, item in value.items()}
    if items and are_counts(list(items)) and max(items) < len(items) + _MOST_GAPS:
        return [items.get(index) for index in range(max(items) + 1)]
    if "param_groups" in items:  # An optimizer with no state, such as plain SGD, saves no key.
        items.setdefault("state", {})
        # `optimizer.state_dict()` numbers its parameters, and `get_state_dict` names them.
        groups = children(items["param_groups"]).values()
        lists = (children(children(group).get("params")) for group in groups)
        if not any(type(each) is str for params in lists for each in params.values()):
            items["state"] = _with_int_keys(items["state"])
    if "milestones" in items and "last_epoch" in items:  # A MultiStepLR.
        items["milestones"] = _with_int_keys(items["milestones"])
    return items


def _with_int_keys(value: Any) -> Any:
    """The format turns keys into text, and torch would silently ignore those of the wrong type."""
    if type(value) is not dict:
        return value
    return {int(k) if re.fullmatch("[0-9]{1,18}", str(k)) else k: v for k, v in value.items()}


def _attributes(value: Any) -> dict[str, Any]:
    return value.state if isinstance(value, Placeholder) and type(value.state) is dict else {}


def _index(index: Any) -> tuple[str, Shape | None]:
    name, offset = (_attributes(index).get(key) for key in ("fqn", "offset"))
    if type(name) is not str:
        raise Damaged("The metadata has an item with no name")
    return name, None if offset is None else checked_shape(offset, f"a chunk of {name!r:.200}")


def _content(
    name: str, description: dict[str, Any], items: dict[tuple[str, Shape | None], DcpItem]
) -> DcpTensor | DcpItem:
    what = f"{name!r:.200}"

    def item_at(offsets: Shape | None) -> DcpItem:
        if (name, offsets) not in items:
            raise Damaged(f"The metadata does not say where {what} is stored")
        return items[name, offsets]

    match description:
        case {
            "properties": Placeholder(state=[GlobalName(dtype), *_] | {"dtype": GlobalName(dtype)}),
            "size": size,
            "chunks": list(listed),
        }:
            tensor = DcpTensor(dtype.removeprefix("torch."), checked_shape(size, what), {})
        case _ if description:
            raise Damaged(f"The metadata of {what} is not a tensor's")
        case _:
            return item_at(None)
    for chunk in map(_attributes, listed):
        offsets, sizes = (checked_shape(chunk.get(key), what) for key in ("offsets", "sizes"))
        if not len(offsets) == len(sizes) == len(tensor.shape):
            raise Damaged(f"A chunk of {what} has another number of dimensions")
        if math.prod(sizes):
            box = tuple(range(at, at + size) for at, size in zip(offsets, sizes, strict=True))
            tensor.chunks[box] = item_at(offsets)
    return tensor
