"""Protobuf message classes made from a compact schema, for TensorFlow's file formats without its generated code."""

import functools
import re
from typing import Any

_FIELD = re.compile(r"(repeated |oneof )?(\w+) (\w+) = (\d+)")


@functools.cache
def message_class(schema: str, name: str) -> Any:
    """Returns the class of one message of a proto3 `schema`. protobuf is imported on first use.

    A schema is a series of `Message { type field = 1; repeated Other field = 2 }`. The fields of a message that are
    marked `oneof` form one group, called `kind`.
    """
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="schema", syntax="proto3")
    types = descriptor_pb2.FieldDescriptorProto
    for title, fields in re.findall(r"(\w+) {(.*?)}", schema, re.DOTALL):
        message = file.message_type.add(name=title, oneof_decl=[{"name": "kind"}] if "oneof " in fields else [])
        for label, kind, field, number in _FIELD.findall(fields):
            options: dict[str, Any] = {"type": f"TYPE_{kind.upper()}"} if kind.islower() else {"type_name": kind}
            options |= {"repeated ": {"label": types.LABEL_REPEATED}, "oneof ": {"oneof_index": 0}, "": {}}[label]
            message.field.add(name=field, number=int(number), **options)
    pool = descriptor_pool.DescriptorPool()  # Our own, so that nothing clashes with TensorFlow's or TensorBoard's.
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
