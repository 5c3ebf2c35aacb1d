"""Refusals of what the gateway, or the guest's release, does not do."""

from otro_protocol.wire import ApiError


def unsupported(param: str, message: str) -> ApiError:
    return ApiError(message, code="unsupported_parameter", param=param)


def lacking(ability: str, param: str) -> ApiError:
    message = (
        f"No prompt was sent. The guest's release cannot {ability}. Ask the operator to upgrade."
    )
    return ApiError(message, status=501, code="unsupported_by_guest", param=param)
