"""Parses a TDX quote. Nothing here is authenticated."""

from dataclasses import dataclass

import dcap_qvl  # type: ignore[import-untyped]

from otro_attestation.binary import Reader
from otro_attestation.certificates import Chain, load_chain
from otro_base.errors import RefusedError, refusing
from otro_base.reasons import Reason

MAX_QUOTE_BYTES = 32 << 10

_TEE_TDX = 0x81
_REPORT_10_BYTES = 584
_TD_BODY_TYPES = (2, 3, 4)
_QE_REPORT_DATA, _PCK_CHAIN = 6, 5


@dataclass(frozen=True)
class Quote:
    raw: bytes
    version: int
    attributes: int
    xfam: int
    mrtd: bytes
    rtmrs: tuple[bytes, ...]
    report_data: bytes
    pck_chain: Chain
    fmspc: str
    pck_authority: str
    # Quote services hand back their whole buffer, so zeros may follow the quote.
    padding: bytes


def parse_quote(raw: bytes) -> Quote:
    reader = Reader(raw, Reason.QUOTE_MALFORMED)
    reader.require(len(raw) <= MAX_QUOTE_BYTES, f"the quote is over {MAX_QUOTE_BYTES} bytes")
    version = reader.number(2, "the header")
    reader.take(2, "the header")
    tee = reader.number(4, "the header")
    reader.take(40, "the header")
    reader.require(version in (3, 4, 5), f"quote version {version} is unknown")
    if version == 3 or tee != _TEE_TDX:
        raise RefusedError(Reason.QUOTE_NOT_TDX, "this is a quote of SGX or another TEE")
    if version == 4:
        reader.take(_REPORT_10_BYTES, "the TD report")
    elif reader.number(2, "the body type") in _TD_BODY_TYPES:
        reader.counted(4, "the TD report")
    else:
        raise RefusedError(Reason.QUOTE_NOT_TDX, "the quote's body is not a TD report")
    pem = _pck_chain(reader.nested(4, "the signature data"))

    with refusing(Reason.QUOTE_MALFORMED, "the quote does not parse"):
        parsed = dcap_qvl.parse_quote(raw)
        report = parsed.report
        return Quote(
            raw=raw,
            version=version,
            attributes=int.from_bytes(report.td_attributes, "little"),
            xfam=int.from_bytes(report.xfam, "little"),
            mrtd=report.mr_td,
            rtmrs=(report.rt_mr0, report.rt_mr1, report.rt_mr2, report.rt_mr3),
            report_data=report.report_data,
            pck_chain=load_chain(pem, Reason.QUOTE_MALFORMED),
            fmspc=parsed.fmspc(),
            pck_authority=parsed.ca(),
            padding=reader.rest,
        )


def _pck_chain(signature: Reader) -> bytes:
    """Walks the nested lengths, which no signature covers, and allows no slack in them."""
    signature.take(128, "the signature and attestation key")
    kind = signature.number(2, "the certification type")
    signature.require(kind == _QE_REPORT_DATA, f"certification type {kind} is unsupported")
    certification = signature.nested(4, "the certification data")
    certification.take(384 + 64, "the quoting enclave's report")
    certification.counted(2, "the authentication data")
    kind = certification.number(2, "the certification type")
    certification.require(kind == _PCK_CHAIN, "the quote has no PCK chain; is the host registered?")
    pem = certification.counted(4, "the PCK chain")
    signature.require(signature.done and certification.done, "the signature data has extra bytes")
    return pem
