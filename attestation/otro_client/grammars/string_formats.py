"""Patterns of valid values for each `format` that is enforced. Others are only annotations."""

_YEAR = r"[1-9]\d{3}"
_LEAP_YEAR = r"(?:[1-9]\d(?:0[48]|[2468][048]|[13579][26])|(?:[2468][048]|[13579][26])00)"
_DAY = (
    r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
    r"|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
)
_DATE = rf"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(?:\.\d{{1,6}})?(?:Z|[+-]{_MINUTE})"
_CLOCK = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_DAYS = r"(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)"
_LABEL = r"[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*"
_ATOM = r"[A-Za-z0-9_%+'-]+"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX = "[0-9a-fA-F]"
_GROUP = _HEX + "{1,4}"
_IPV6 = "|".join(
    [f"(?:{_GROUP}:){{7}}{_GROUP}", f"::(?:(?:{_GROUP}:){{0,6}}{_GROUP})?"]
    + [f"(?:{_GROUP}:){{{n}}}:(?:(?:{_GROUP}:){{0,{6 - n}}}{_GROUP})?" for n in range(1, 7)]
)
_URI_CHARACTER = rf"(?:[\w.~!$&'()*+,;=:@-]|%{_HEX}{_HEX})"
_PATH = rf"(?:{_URI_CHARACTER}|/)*"
_QUERY = rf"(?:{_URI_CHARACTER}|[/?])*"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_PLACE = rf"(?://{_HOST}(?::\d{{1,4}})?(?:/{_PATH})?|///{_PATH}|{_URI_CHARACTER}{_PATH})"

PATTERNS = {
    name: f"^(?:{pattern})$"
    for name, pattern in {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}T{_TIME}",
        "duration": rf"P(?:{_DAYS}(?:{_CLOCK})?|{_CLOCK}|\d+W)",
        "email": rf"{_ATOM}(?:\.{_ATOM})*@(?:{_LABEL}\.)+[A-Za-z]{{2,}}",
        "hostname": _HOST,
        "ipv4": rf"(?:{_OCTET}\.){{3}}{_OCTET}",
        "ipv6": _IPV6,
        "uri": rf"[a-z][a-z0-9+.-]*:{_PLACE}(?:\?{_QUERY})?(?:#{_QUERY})?",
        "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    }.items()
}
