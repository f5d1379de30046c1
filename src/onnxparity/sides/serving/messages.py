"""The protobuf messages of the protocol and of Triton's configuration, with only the fields that are read here.

Describing them at run time spares users generated code, which would tie them to one release of protobuf.
"""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

CONFIG_TYPES = (
    *("INVALID", "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"),
    *("FP16", "FP32", "FP64", "STRING", "BF16"),
)

# Each field is its number and its type; a * marks a repeated one.
_MESSAGES = {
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
    "ConfigInput": {
        "name": (1, "string"),
        "data_type": (2, "DataType"),
        "dims": (4, "*int64"),
        "reshape": (5, "Reshape"),
    },
    "ConfigOutput": {
        "name": (1, "string"),
        "data_type": (2, "DataType"),
        "dims": (3, "*int64"),
        "reshape": (5, "Reshape"),
    },
    "Reshape": {"shape": (1, "*int64")},
    "StatisticsResponse": {"versions": (1, "*Statistics")},
    "Statistics": {"executions": (5, "uint64"), "requests": (6, "Outcomes")},
    "Outcomes": {"success": (1, "Tally")},
    "Tally": {"count": (1, "uint64")},
}


@cache
def descriptor_bytes() -> bytes:
    file = descriptor_pb2.FileDescriptorProto(name="serving.proto", syntax="proto3")
    types = file.enum_type.add(name="DataType")
    for number, name in enumerate(CONFIG_TYPES):
        types.value.add(name=f"TYPE_{name}", number=number)
    kinds = descriptor_pb2.FieldDescriptorProto
    for message_name, fields in _MESSAGES.items():
        described = file.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            field = described.field.add(name=name, number=number)
            field.label = kinds.LABEL_REPEATED if kind.startswith("*") else kinds.LABEL_OPTIONAL
            if (kind := kind.lstrip("*")).islower():
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
            else:
                field.type, field.type_name = kinds.TYPE_MESSAGE if kind in _MESSAGES else kinds.TYPE_ENUM, f".{kind}"
    return file.SerializeToString()


@cache
def _pool() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(descriptor_bytes())
    return pool


def message(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))
