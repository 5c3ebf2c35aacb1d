"""Applies a tenant's policy to a TDX platform."""

from datetime import UTC, datetime

from otro_attestation.caveats import ANY_PLATFORM
from otro_attestation.checklist import Checklist
from otro_attestation.collateral import IntelCollateral
from otro_attestation.policy import Policy
from otro_attestation.roots import Roots
from otro_attestation.tdx.authenticate import Platform, authenticate_quote
from otro_attestation.tdx.quote import Quote
from otro_base.errors import RefusedError
from otro_base.reasons import Reason

SEPT_VE_DISABLE = 1 << 28
# LASS, PKS and Key Locker give the guest more protection and the host nothing.
_ALLOWED_ATTRIBUTES = SEPT_VE_DISABLE | 1 << 27 | 1 << 30 | 1 << 31
_PERFMON = 1 << 63
# x87, SSE, AVX, AVX-512, PKRU, CET, user interrupts, AMX and APX. Processor trace (8) and
# last-branch records (15) would record the guest's control flow.
_ALLOWED_XFAM = sum(1 << bit for bit in (0, 1, 2, 5, 6, 7, 9, 11, 12, 14, 17, 18, 19))

# dcap-qvl refuses these after the last signature has held, and returns no claims.
_AUTHENTIC_BUT_UNRATED = {
    Reason.TCB_REVOKED: "Revoked",
    Reason.TCB_UNKNOWN: None,
    Reason.TDX_MODULE: None,
    Reason.TD_DEBUG: None,
    Reason.TD_ATTRIBUTES: None,
}


def verify_quote(
    quote: Quote,
    collateral: IntelCollateral,
    *,
    policy: Policy,
    roots: Roots,
    at: datetime,
    checklist: Checklist,
) -> Platform:
    """Says nothing of what the guest runs: the caller judges the registers and report data."""
    try:
        platform = authenticate_quote(quote, collateral, roots.intel, at)
    except RefusedError as error:
        if error.reason in _AUTHENTIC_BUT_UNRATED:
            checklist.facts["tcb_status"] = _AUTHENTIC_BUT_UNRATED[error.reason]
        raise
    checklist.passed("TDX quote", f"version {quote.version}, signed under the pinned root")
    checklist.facts.update(
        tcb_status=platform.tcb_status,
        advisory_ids=list(platform.advisories),
        tcb_evaluation_data_number=platform.tcb_evaluation,
        fmspc=quote.fmspc,
        ppid=platform.ppid,
        mrtd=quote.mrtd.hex(),
        rtmrs=[register.hex() for register in quote.rtmrs],
        report_data=quote.report_data.hex(),
    )

    if platform.tcb_evaluation < policy.minimum_tcb_evaluation:
        raise RefusedError(
            Reason.COLLATERAL_SUPERSEDED,
            f"TCB evaluation {platform.tcb_evaluation} is older than the policy's minimum, "
            f"{policy.minimum_tcb_evaluation}",
        )
    checklist.passed("Intel collateral", f"current, TCB evaluation {platform.tcb_evaluation}")

    _check_tcb(platform, policy, at, checklist)

    if unwanted := quote.attributes & ~_ALLOWED_ATTRIBUTES:
        name = "PERFMON" if unwanted == _PERFMON else f"{unwanted:#x}"
        raise RefusedError(Reason.TD_ATTRIBUTES, f"the TD has the attribute {name}")
    if unwanted := quote.xfam & ~_ALLOWED_XFAM:
        raise RefusedError(Reason.TD_FEATURES, f"the TD has the XFAM features {unwanted:#x}")
    checklist.passed("TD attributes", "no debugging, profiling, tracing or migration")

    if policy.platforms is not None and platform.ppid not in policy.platforms:
        raise RefusedError(Reason.PLATFORM_NOT_ALLOWED, f"platform {platform.ppid} is not listed")
    checklist.passed("Platform identity", platform.ppid)
    if policy.platforms is None:
        checklist.warn(ANY_PLATFORM)
    return platform


def _check_tcb(platform: Platform, policy: Policy, at: datetime, checklist: Checklist) -> None:
    advisories = set(platform.advisories)
    if refused := advisories.intersection(policy.refused_advisories):
        raise RefusedError(Reason.TCB_ADVISORY, f"affected by {', '.join(sorted(refused))}")
    if platform.tcb_status == "UpToDate":
        checklist.passed("Platform TCB", "UpToDate")
        return
    state = f"{platform.tcb_status} ({', '.join(platform.advisories) or 'no advisories'})"
    ends = [
        exception.expires
        for exception in policy.tcb_exceptions
        if exception.status == platform.tcb_status and advisories <= set(exception.advisories)
    ]
    if not ends:
        raise RefusedError(Reason.TCB_STATUS, f"Intel rates this platform {state}")
    if at.astimezone(UTC).date() >= max(ends):
        raise RefusedError(Reason.TCB_STATUS, f"your exception for {state} expired on {max(ends)}")
    checklist.waived("Platform TCB", f"{state}, by your exception that expires on {max(ends)}")
