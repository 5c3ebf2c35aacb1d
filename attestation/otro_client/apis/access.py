"""Who may call a gateway."""

import hashlib
import hmac
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import Scope

from otro_base.errors import UsageError
from otro_protocol.wire import ApiError

_CALLER = "otro.caller"

log = logging.getLogger("otro")


@dataclass(frozen=True)
class Access:
    """By default, every program on this machine."""

    # Gives each caller's name with the `digest` of its key. It is asked anew for each request.
    keys: Callable[[], Mapping[str, str]] | None = None
    # What the Host header may name beside loopback. With keys and without these, it may name any.
    hosts: frozenset[str] = frozenset()

    def admit(self, scope: Scope) -> None:
        """Notes the caller for `caller_of`, or raises ApiError."""
        headers = Headers(scope=scope)
        # Any page can post to loopback, and one whose name resolves to loopback can read it too.
        if "origin" in headers or not self._allows(headers.get("host", "")):
            message = "This endpoint serves programs, not web pages, and only under its own names."
            raise ApiError(message, status=403, code="forbidden_origin")
        if self.keys and scope["path"] != "/health":
            scope[_CALLER] = _identify(headers, self.keys)

    def _allows(self, header: str) -> bool:
        host = host_name(header)
        return is_loopback(host) or host in self.hosts or bool(self.keys and not self.hosts)


def caller_of(scope: Scope) -> str:
    """The name of the request's API key, or "" where there are no keys."""
    return str(scope.get(_CALLER, ""))


def digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def host_name(authority: str) -> str:
    """Without a port, or the brackets of an IPv6 address."""
    parts = re.fullmatch(r"\[(.*)\](?::\d+)?|([^:]*):\d+", authority)
    return (parts[1] or parts[2] or "" if parts else authority).lower()


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _identify(headers: Headers, keys: Callable[[], Mapping[str, str]]) -> str:
    try:
        known = keys()
    except UsageError as error:
        log.error("Nobody is admitted until the API keys can be read: %s", error.detail)
        message = "The proxy can't read its API keys. Its log says why."
        raise ApiError(message, status=503, code="keys_unreadable") from None
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    digests = [digest(key) for key in given if key]
    names = [name for d in digests for name, kept in known.items() if hmac.compare_digest(d, kept)]
    if not names:
        message = "This proxy needs one of its API keys, as a bearer token or in x-api-key."
        raise ApiError(message, status=401, code="invalid_api_key")
    return names[0]
