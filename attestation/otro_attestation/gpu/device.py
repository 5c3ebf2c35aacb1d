"""Establishes that a genuine Hopper GPU signed a report."""

from dataclasses import dataclass
from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature

from otro_attestation.certificates import Chain, common_name, ecdsa_key, load_chain, verify_chain
from otro_attestation.gpu.report import Opaque, Report, parse_report
from otro_base.errors import RefusedError, refusing
from otro_base.reasons import Reason

DICE_FWID = x509.ObjectIdentifier("2.23.133.5.4.1")
# The extension ends with the FWID: SEQUENCE { OID sha384, OCTET STRING (48) }.
FWID_HEADER = bytes.fromhex("303d06096086480165030402020430")


@dataclass(frozen=True)
class Device:
    # The serial number of the certificate made at the factory. The leaf changes with firmware.
    id: str
    chain: Chain
    report: Report

    @property
    def revocable_chain(self) -> Chain:
        """The GPU makes its own leaf, so NVIDIA's responder does not know that one."""
        return self.chain[1:]


def authenticate_device(raw_report: bytes, pem: bytes, root: str, at: datetime) -> Device:
    chain = load_chain(pem, Reason.GPU_CHAIN)
    verify_chain(chain, length=5, root=root, at=at, reason=Reason.GPU_CHAIN)
    with refusing(Reason.GPU_CHAIN, "the chain does not identify a GPU"):
        # NVIDIA signs this name, whereas the device itself names its leaf.
        chip = common_name(chain[1]).split()[0]
        if chip != "GH100":
            raise RefusedError(Reason.GPU_UNSUPPORTED, f"the device is a {chip}, not a GH100")
        (serial,) = chain[1].subject.get_attributes_for_oid(x509.NameOID.SERIAL_NUMBER)

    report = parse_report(raw_report)
    r, s = int.from_bytes(report.signature[:48]), int.from_bytes(report.signature[48:])
    with refusing(Reason.GPU_SIGNATURE, "the report's signature does not hold"):
        algorithm = ec.ECDSA(hashes.SHA384())
        ecdsa_key(chain[0]).verify(encode_dss_signature(r, s), report.signed, algorithm)
    return Device(str(serial.value).lower(), chain, report)


def check_firmware_id(device: Device) -> None:
    """The firmware that the boot ROM certified must be the one that wrote the report."""
    reported = device.report.opaque.get(Opaque.FWID)
    if reported is None:
        version = device.report.driver_version
        raise RefusedError(Reason.GPU_UNSUPPORTED, f"driver {version} reports no firmware id")
    with refusing(Reason.GPU_FIRMWARE_ID, "the GPU's certificate has no firmware id"):
        certified = device.chain[0].extensions.get_extension_for_oid(DICE_FWID).value.public_bytes()
    if len(reported) != 48 or not certified.endswith(FWID_HEADER + reported):
        raise RefusedError(Reason.GPU_FIRMWARE_ID, "report and certificate name different firmware")
