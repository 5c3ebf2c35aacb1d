"""A named kind of VM. Memory, vCPUs, devices and QEMU's version decide its ACPI tables."""

from collections.abc import Sequence
from itertools import dropwhile
from typing import Annotated, Literal, Self

from pydantic import Field

from otro_attestation.boot.log import Event, parse_log, sha384
from otro_base.errors import UsageError
from otro_base.schema import Document, Hex, Name, Sha384

_FIRST_ACPI_EVENT = 8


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
        variables = _boot_variables(events)
        values = boot_variable_values(events)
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


def boot_variable_values(events: Sequence[Event]) -> list[bytes]:
    # UEFI_VARIABLE_DATA: a GUID, the name's length in characters, a length, name and value.
    logged = (event.data for event in _boot_variables(events))
    return [data[32 + 2 * int.from_bytes(data[16:24], "little") :] for data in logged]


def _boot_variables(events: Sequence[Event]) -> list[Event]:
    """They are all that RTMR0 gets after the kernel has been measured."""
    from_the_kernel_on = dropwhile(lambda event: event.register == 0, events)
    return [event for event in from_the_kernel_on if event.register == 0]
