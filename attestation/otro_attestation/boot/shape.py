"""A named kind of VM. Memory, vCPUs, devices and QEMU's version decide its ACPI tables."""

from typing import Annotated, Literal, Self

from pydantic import Field

from otro_attestation.boot.log import parse_log, sha384
from otro_base.errors import UsageError
from otro_base.schema import Document, Hex, Name, Sha384

_FIRST_ACPI_EVENT, _FIRST_BOOT_VARIABLE = 8, 12


class Shape(Document):
    version: Literal[1] = 1
    name: Name
    memory_mib: Annotated[int, Field(ge=256, le=1 << 24)]
    vcpus: Annotated[int, Field(ge=1, le=4096)]
    # Of QEMU's etc/table-loader, etc/acpi/rsdp and etc/acpi/tables.
    acpi: tuple[Sha384, Sha384, Sha384]
    # The values of BootOrder and of each Boot#### that it lists.
    boot_variables: Annotated[tuple[Hex, ...], Field(max_length=32)]

    @property
    def memory_bytes(self) -> int:
        return self.memory_mib << 20

    @classmethod
    def record(
        cls,
        name: str,
        *,
        memory_mib: int,
        vcpus: int,
        boot_log: bytes,
        acpi: tuple[bytes, bytes, bytes],
    ) -> Self:
        """From a boot on a host that you trust. Publish the `acpi` files for tenants to inspect.

        Each digest is computed from data that can be inspected, and must equal the log's.
        """
        events = parse_log(boot_log).events
        loader, rsdp, tables = map(sha384, acpi)
        variables = [event for event in events[_FIRST_BOOT_VARIABLE:] if event.register == 0]
        # UEFI_VARIABLE_DATA: a GUID, the name's length in characters, a length, name and value.
        values = [e.data[32 + 2 * int.from_bytes(e.data[16:24], "little") :] for e in variables]
        logged = [e.digest for e in (*events[_FIRST_ACPI_EVENT:][:3], *variables)]
        if logged != [loader, rsdp, tables, *map(sha384, values)]:
            raise UsageError(
                "the ACPI files or boot variables are not those that the log measured",
                "Take the log and the three files from one direct kernel boot.",
            )
        return cls(
            name=name,
            memory_mib=memory_mib,
            vcpus=vcpus,
            acpi=(loader, rsdp, tables),
            boot_variables=tuple(values),
        )
