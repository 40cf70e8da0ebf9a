"""Protobuf messages, whose types are built at run time from a short schema.

Generated code would tie tffs to a few versions of `protobuf`, and TensorFlow pins its own. Each
schema has a private pool, so its names cannot clash with TensorFlow's.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from tffs._interpreter.forks import hold_forks
from tffs.formats.errors import Damaged


class Schema:
    """proto3 message types by name, each with fields such as `{1: "repeated int64 size"}`.

    A field may start with "repeated", or with "oneof" to join its message's one oneof, "kind".
    Its type is a scalar's name or another message's. `protobuf` is imported on first use.
    """

    def __init__(self, **messages: Mapping[int, str]) -> None:
        self._messages = messages

    def new(self, name: str) -> Any:
        return self._types[name]()

    def parse(self, name: str, data: bytes | memoryview) -> Any:
        """Raises Damaged. A field of an unknown number, or of the wrong wire type, is skipped."""
        message = self._types[name]()
        try:
            message.MergeFromString(data)
        except MemoryError:
            raise
        except Exception as error:  # DecodeError, or UnicodeDecodeError from the pure-Python build.
            raise Damaged(f"A protobuf message is damaged: {error}") from None
        return message

    @cached_property
    def _types(self) -> dict[str, Any]:
        with hold_forks():
            from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
        file = descriptor_pb2.FileDescriptorProto(name="tffs.proto", syntax="proto3")
        for name, fields in self._messages.items():
            message = file.message_type.add(name=name)
            for number, declaration in fields.items():
                *labels, kind, field_name = declaration.split()
                field = message.field.add(name=field_name, number=number)
                field.label = field.LABEL_REPEATED if "repeated" in labels else field.LABEL_OPTIONAL
                if kind in self._messages:
                    field.type, field.type_name = field.TYPE_MESSAGE, kind
                else:
                    field.type = field.Type.Value(f"TYPE_{kind.upper()}")
                if "oneof" in labels:
                    field.oneof_index = 0
                    if not message.oneof_decl:
                        message.oneof_decl.add(name="kind")
        pool = descriptor_pool.DescriptorPool()
        pool.Add(file)
        found = pool.FindFileByName(file.name).message_types_by_name
        return {name: message_factory.GetMessageClass(found[name]) for name in self._messages}
