"""The protobuf messages of the protocol and of Triton's extensions, with only the fields that are read here.

Describing them at run time spares users generated code, which would tie them to one release of protobuf.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Messages = Mapping[str, Mapping[str, tuple[int, str]]]
"""Each field is its number and its type. A * marks a repeated one, and a | those of which only one may be set."""

_MESSAGES: Messages = {
    "Empty": {},
    "Server": {"name": (1, "string"), "version": (2, "string")},
    "ModelName": {"name": (1, "string"), "version": (2, "string")},
    "Ready": {"ready": (1, "bool")},
    "Metadata": {"inputs": (4, "*Tensor"), "outputs": (5, "*Tensor")},
    "Tensor": {"name": (1, "string"), "datatype": (2, "string"), "shape": (3, "*int64"), "contents": (5, "Contents")},
    "Contents": {
        "bools": (1, "*bool"),
        "ints": (2, "*int32"),
        "int64s": (3, "*int64"),
        "uints": (4, "*uint32"),
        "uint64s": (5, "*uint64"),
        "floats": (6, "*float"),
        "doubles": (7, "*double"),
        "strings": (8, "*bytes"),
    },
    "InferRequest": {"name": (1, "string"), "version": (2, "string"), "inputs": (5, "*Tensor"), "raw": (7, "*bytes")},
    "InferResponse": {"outputs": (5, "*Tensor"), "raw": (6, "*bytes")},
    "ConfigResponse": {"config": (1, "Config")},
    "Config": {"max_batch_size": (4, "int32"), "input": (5, "*ConfigInput"), "output": (6, "*ConfigOutput")},
    "ConfigInput": {"name": (1, "string"), "reshape": (5, "Reshape"), "optional": (8, "bool")},
    "ConfigOutput": {"name": (1, "string"), "reshape": (5, "Reshape")},
    "Reshape": {"shape": (1, "*int64")},
    "StatisticsResponse": {"versions": (1, "*Statistics")},
    "Statistics": {"executions": (5, "uint64"), "requests": (6, "Outcomes")},
    "Outcomes": {"success": (1, "Tally")},
    "Tally": {"count": (1, "uint64")},
}


def described(messages: Messages, enums: Mapping[str, Sequence[str]]) -> bytes:
    """A proto3 file of these types, in the form that a descriptor pool takes."""
    file = descriptor_pb2.FileDescriptorProto(name="serving.proto", syntax="proto3")
    for name, values in enums.items():
        file.enum_type.add(name=name, value=[{"name": value, "number": index} for index, value in enumerate(values)])
    kinds = descriptor_pb2.FieldDescriptorProto
    for message_name, fields in messages.items():
        owner = file.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            field = owner.field.add(name=name, number=number)
            field.label = kinds.LABEL_REPEATED if kind.startswith("*") else kinds.LABEL_OPTIONAL
            if kind.startswith("|"):
                field.oneof_index = 0
            if (kind := kind.lstrip("*|")).islower():
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
            else:
                field.type, field.type_name = kinds.TYPE_ENUM if kind in enums else kinds.TYPE_MESSAGE, f".{kind}"
        if any(field.HasField("oneof_index") for field in owner.field):
            owner.oneof_decl.add(name="choice")
    return file.SerializeToString()


def classes_of(file: bytes) -> Callable[[str], Any]:
    """The class of each message in a file, by its name."""
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file)
    return lambda name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def descriptor_bytes() -> bytes:
    return described(_MESSAGES, {})


@cache
def _classes() -> Callable[[str], Any]:
    return classes_of(descriptor_bytes())


def message(name: str) -> Any:
    return _classes()(name)
