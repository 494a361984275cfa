"""Compiles a dialect's .proto file at start-up, so that there is no generated code to go stale."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from google.protobuf.unknown_fields import UnknownFieldSet

from wire_protocol.config import limits
from wire_protocol.errors import RequestError, StartupError


class ProtoSchema:
    """A compiled .proto file. Its pool is private, as clients put the same names in protobuf's."""

    def __init__(self, proto: Path) -> None:
        self._pool = DescriptorPool()
        with tempfile.TemporaryDirectory() as folder:
            compiled = Path(folder, "descriptors")
            # protoc gets its own process, as its static copy of protobuf clashes with NIXL's.
            protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{proto.parent}"]
            arguments = [f"--descriptor_set_out={compiled}", "--include_imports", proto.name]
            if subprocess.run([*protoc, *arguments]).returncode:
                raise StartupError(f"{proto} does not compile.")
            for file in FileDescriptorSet.FromString(compiled.read_bytes()).file:
                self._pool.Add(file)
        self.file = self._pool.FindFileByName(proto.name)

    def message(self, name: str) -> Any:
        return GetMessageClass(self.file.message_types_by_name[name])

    def enum_names(self, name: str) -> list[str]:
        """Returns an enum's names in order of value, without the enum's own name as a prefix."""
        return [
            value.name.removeprefix(name) for value in self.file.enum_types_by_name[name].values
        ]


def check_message(root: Message, lenient: tuple[str, ...] = ()) -> None:
    """Bounds the entries, which can take a byte each on the wire, and refuses unknown fields.

    Protobuf would skip unknown fields in silence. Only the types named in `lenient` may have them.
    """
    pending, entries = [root], 0
    while pending:
        message = pending.pop()
        name = message.DESCRIPTOR.name
        if name not in lenient and len(unknown := UnknownFieldSet(message)):
            number = unknown[0].field_number
            raise RequestError(f"Field {number} of {name} is not one that this server supports.")
        for field, value in message.ListFields():
            entries += len(value) if field.is_repeated else 1
            if entries > limits.MAX_GRPC_ENTRIES:
                raise RequestError(f"The message has over {limits.MAX_GRPC_ENTRIES} entries.")
            if field.message_type is None:
                continue
            if field.message_type.GetOptions().map_entry:
                pending += value.values()
            else:
                pending += value if field.is_repeated else [value]
