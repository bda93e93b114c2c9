"""The few fields of an ONNX file that opening needs. The onnx package takes longer to import than a model to open."""

from collections import defaultdict
from typing import NamedTuple

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from seqdraft.bundle.held import HeldFolder

# Field numbers in onnx.proto.
MODEL_GRAPH, GRAPH_INITIALIZER, GRAPH_INPUT, GRAPH_OUTPUT, VALUE_NAME = 7, 5, 11, 12, 1
TENSOR_NAME, TENSOR_EXTERNAL_DATA, ENTRY_KEY, ENTRY_VALUE = 8, 13, 1, 2
UNREADABLE = (DecodeError, LookupError, ValueError)


class ExternalData(NamedTuple):
    """Where a graph finds one of its weights."""

    name: str
    file: str
    offset: int
    length: int


class OnnxFile:
    def __init__(self, folder: HeldFolder, name: str) -> None:
        self._folder, self._name = folder, name
        try:
            self._graph = _fields(_fields(folder.contents(name))[MODEL_GRAPH][0])
            self.inputs, self.outputs = (
                tuple(_fields(value)[VALUE_NAME][0].decode() for value in self._graph[side])
                for side in (GRAPH_INPUT, GRAPH_OUTPUT)
            )
        except UNREADABLE as error:
            raise folder.damaged(f"{name} is not an ONNX graph") from error

    def weights(self) -> list[ExternalData]:
        found = []
        try:
            for tensor in map(_fields, self._graph[GRAPH_INITIALIZER]):
                entries = map(_fields, tensor[TENSOR_EXTERNAL_DATA])
                if place := {entry[ENTRY_KEY][0]: entry[ENTRY_VALUE][0].decode() for entry in entries}:
                    sizes = int(place[b"offset"]), int(place[b"length"])
                    found.append(ExternalData(tensor[TENSOR_NAME][0].decode(), place[b"location"], *sizes))
        except UNREADABLE as error:
            raise self._folder.damaged(f"{self._name} does not say where its weights are") from error
        return found


def _fields(message: bytes) -> defaultdict[int, list[bytes]]:
    """A protobuf message's strings and nested messages, by field number."""
    fields = defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(message)):
        if isinstance(data := field.data, bytes):
            fields[field.field_number].append(data)
    return fields
