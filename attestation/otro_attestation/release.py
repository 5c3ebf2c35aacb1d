"""A release's manifest: the measurements that its image must produce."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, StrictInt, StringConstraints

from otro_attestation.boot.firmware import Firmware
from otro_attestation.boot.kernel import authenticode, command_line_digest, patch_like_qemu
from otro_attestation.boot.log import Event, replay, sha384
from otro_attestation.boot.sequence import Step, differences, direct_boot, events_of
from otro_attestation.boot.shape import Shape
from otro_base.errors import RefusedError
from otro_base.reasons import Reason
from otro_base.schema import Bytes32, Document, Name, Sha384

__all__ = ["Release", "Shape"]

ImageProfile = Literal["h100", "rehearsal"]
_Line = Annotated[str, StringConstraints(pattern=r"^[ -~]+$", max_length=1900)]


class MeasuredShape(Document):
    """A shape, with the digests that depend on both it and the image."""

    shape: Shape
    td_hob: Sha384
    patched_kernel: Sha384


class Release(Document):
    version: Literal[1] = 1
    name: Name
    # Rises with each release. A policy's `minimum_release` is compared with it.
    serial: Annotated[StrictInt, Field(ge=0)]
    profile: ImageProfile
    # The same firmware, added in one pass and in two.
    mrtd: tuple[Sha384, Sha384]
    variable_store: Sha384
    kernel: Sha384
    initrd: Sha384
    # Holds the root's dm-verity hash. The configuration's hash is appended at boot.
    command_line: _Line
    shapes: Annotated[tuple[MeasuredShape, ...], Field(max_length=64)]
    # Root hashes of the models for which the release's signers vouch.
    models: tuple[Bytes32, ...] = ()
    # SHA-256 by file name, for comparing a rebuild. The verifier does not use them.
    artifacts: Mapping[Name, Bytes32] = Field(default_factory=dict)
    # Why the image can't serve, such as a driver that is too old. Empty if nothing is known.
    not_deployable: Annotated[tuple[_Line, ...], Field(max_length=8)] = ()

    @classmethod
    def predict(
        cls,
        *,
        name: str,
        serial: int,
        profile: ImageProfile,
        firmware: bytes,
        kernel: bytes,
        initrd: bytes,
        command_line: str,
        shapes: Sequence[Shape],
        models: Sequence[bytes] = (),
        artifacts: Mapping[str, bytes] | None = None,
        not_deployable: Sequence[str] = (),
    ) -> Self:
        """Computes the manifest from the files that the host will boot."""
        tdvf = Firmware(firmware)
        measured = (
            MeasuredShape(
                shape=shape,
                td_hob=tdvf.td_hob(shape.memory_bytes),
                patched_kernel=authenticode(
                    patch_like_qemu(kernel, len(initrd), shape.memory_bytes)
                ),
            )
            for shape in shapes
        )
        return cls(
            name=name,
            serial=serial,
            profile=profile,
            mrtd=(tdvf.mrtd(), tdvf.mrtd(two_pass=True)),
            variable_store=tdvf.variable_store(),
            kernel=authenticode(kernel),
            initrd=sha384(initrd),
            command_line=command_line,
            shapes=tuple(measured),
            models=tuple(models),
            artifacts=dict(sorted((artifacts or {}).items())),
            not_deployable=tuple(not_deployable),
        )

    def command_line_for(self, configuration: bytes) -> str:
        """What the host must pass to QEMU's -append."""
        return f"{self.command_line} otro.configuration={hashlib.sha256(configuration).hexdigest()}"

    def rtmrs(self, configuration: bytes) -> dict[str, tuple[bytes, ...]]:
        """RTMR0 to RTMR3 by shape, with an unpatched kernel and no SecureBoot variable."""
        return {m.shape.name: replay(events_of(self.steps(m, configuration))) for m in self.shapes}

    def match_boot(self, mrtd: bytes, events: Sequence[Event], configuration: bytes) -> Shape:
        """The shape in which these authenticated measurements are a boot of this release."""
        if mrtd not in self.mrtd:
            detail = f"MRTD {mrtd.hex()[:16]}... is not the release's firmware"
            raise RefusedError(Reason.FIRMWARE_MISMATCH, detail)
        attempts = []
        for measured in self.shapes:
            found = differences(events, self.steps(measured, configuration))
            if not found:
                return measured.shape
            attempts.append(found)
        if not attempts:
            raise RefusedError(Reason.SHAPE_UNKNOWN, "the release lists no shape")
        # The closest shape gives the most useful explanation.
        raise min(
            attempts, key=lambda found: (found[0].reason is Reason.BOOT_SEQUENCE, len(found))
        )[0]

    def steps(self, measured: MeasuredShape, configuration: bytes) -> list[Step]:
        """What a boot in this shape must measure, in order."""
        return direct_boot(
            td_hob=measured.td_hob,
            variable_store=self.variable_store,
            acpi=measured.shape.acpi,
            boot_variables=measured.shape.boot_variables,
            kernel=(self.kernel, measured.patched_kernel),
            command_line=command_line_digest(self.command_line_for(configuration)),
            initrd=self.initrd,
        )
