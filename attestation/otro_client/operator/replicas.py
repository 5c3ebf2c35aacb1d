"""Hands a signed document to a replica's operator port."""

import httpx

from otro_base.errors import RefusedError, UnavailableError, UsageError
from otro_base.reasons import Reason

_SECONDS = 15.0
_REFUSALS = (Reason.TENANTS_MALFORMED, Reason.TENANTS_SIGNATURE, Reason.TENANTS_TOO_OLD)
_REMEDY = "Check that this is the replica's operator port and that it is up, then apply again."


def hand_in(address: str, signed: bytes, serial: int) -> None:
    """Returns only if the replica says that it now holds this serial."""
    url = f"{'' if '://' in address else 'http://'}{address.rstrip('/')}/tenants"
    try:
        response = httpx.put(url, content=signed, timeout=_SECONDS, trust_env=False)
    except (httpx.InvalidURL, httpx.UnsupportedProtocol, OverflowError) as error:
        raise UsageError(str(error), "Give an address such as http://10.0.0.5:9000.") from error
    except httpx.HTTPError as error:
        raise UnavailableError(f"not applied: {error or type(error).__name__}", _REMEDY) from error
    try:
        answer = response.json()
        if response.is_success and answer["tenants_serial"] == serial:
            return
        for reason in _REFUSALS:
            if answer["error"]["code"] == reason.code:
                detail = answer["error"]["message"].removesuffix(f". {reason.remedy}")
                raise RefusedError(reason, f"not applied: {detail}")
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise UnavailableError(f"not applied: an unknown answer ({response.status_code})", _REMEDY)
