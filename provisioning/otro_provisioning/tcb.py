"""How Intel rates a host. Only a guest can ask for the quote that shows it."""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

import httpx

from otro_attestation.bundle import NONCE_BYTES, Bundle
from otro_attestation.checklist import Checklist
from otro_attestation.collateral import IntelCollateral
from otro_attestation.policy import Policy
from otro_attestation.roots import VENDOR_ROOTS
from otro_attestation.tdx.quote import parse_quote
from otro_attestation.tdx.verify import verify_quote
from otro_base.errors import RefusedError
from otro_base.reasons import Reason
from otro_protocol.onboarding import EVIDENCE_ROUTE
from otro_provisioning.findings import Finding

UNKNOWN = Finding(
    "warn",
    "TCB",
    "Intel's rating is unknown until a guest runs here. Tenants refuse a host that is out of date",
    "`otro fleet record-shape HOST` boots one, and reports it.",
)

_OF_THE_HOST = {
    Reason.TCB_STATUS,
    Reason.TCB_ADVISORY,
    Reason.TCB_REVOKED,
    Reason.TCB_UNKNOWN,
    Reason.TDX_MODULE,
    Reason.QUOTING_ENCLAVE,
    Reason.PCK_REVOKED,
}
_UPDATE = (
    "Update the BIOS, the microcode, the TDX module and the quote service, and reboot. If your "
    "tenants grant an exception, put it in otro_policy."
)


def examine(tenant_urls: Iterable[str], policy: Policy) -> Finding:
    """By the first of a host's guests that gives evidence."""
    for url in tenant_urls:
        # Intel's signature vouches for the quote, and nothing is sent but a nonce.
        with suppress(httpx.HTTPError, RefusedError):
            response = httpx.post(
                url + EVIDENCE_ROUTE,
                content=secrets.token_bytes(NONCE_BYTES),
                verify=False,
                trust_env=False,
                timeout=30,
            )
            bundle = Bundle.parse(response.content, Reason.BUNDLE_MALFORMED)
            return rate(bundle.quote, bundle.collateral.intel, policy, datetime.now(UTC))
    return UNKNOWN


def rate(quote: bytes, collateral: IntelCollateral, policy: Policy, at: datetime) -> Finding:
    checklist = Checklist()
    try:
        parsed = parse_quote(quote)
        verify_quote(
            parsed, collateral, policy=policy, roots=VENDOR_ROOTS, at=at, checklist=checklist
        )
    except RefusedError as error:
        if error.reason in _OF_THE_HOST:
            return Finding("fail", "TCB", error.detail, _UPDATE)
        if not any(check.component == "Platform TCB" for check in checklist.checks):
            return Finding("warn", "TCB", f"it can't be rated: {error.detail}", error.remedy)
    (check,) = (check for check in checklist.checks if check.component == "Platform TCB")
    if check.waived:
        return Finding("warn", "TCB", check.detail, "Tenants without that exception refuse it.")
    return Finding("ok", "TCB", f"Intel rates it {check.detail}")
