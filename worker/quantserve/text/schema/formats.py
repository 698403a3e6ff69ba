"""The values of `format`, as regular expressions. Where validators differ, these admit what all of them take."""

from __future__ import annotations

_HEX = "[0-9a-fA-F]"

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"(?:[0-9]{{2}}{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)"
_MONTH_AND_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_MONTH_AND_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_HOUR_AND_MINUTE})"

_DAYS = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_HOURS = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_DURATION = f"P(?:{_DAYS}(?:{_HOURS})?|{_HOURS}|[0-9]+W)"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_WORD = r"[a-zA-Z0-9!#$%&'*+\x2F=?^_`{|}~-]+"
_EMAIL = rf"{_WORD}(?:\.{_WORD})*@(?:{_HOSTNAME}|\[{_IPV4}\])"


def _ipv6() -> str:
    group = f"{_HEX}{{1,4}}"
    forms = [f"{group}(?::{group}){{7}}"]
    for before in range(8):  # `::` stands for one group or more
        head = f"{group}(?::{group}){{{before - 1}}}" if before else ""
        tail = f"(?:{group}(?::{group}){{0,{6 - before}}})?" if before < 7 else ""
        forms.append(f"{head}::{tail}")
    return f"(?:{'|'.join(forms)})"


def _uri_character(more: str) -> str:
    return f"(?:[a-zA-Z0-9._~!$&'()*+,;={more}-]|%{_HEX}{{2}})"


def _uuid(version: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"


_IPV6 = _ipv6()
_SEGMENTS = rf"(?:\x2F{_uri_character(':@')}*)*"
_AUTHORITY = rf"\x2F\x2F(?:{_uri_character(':')}*@)?(?:\[{_IPV6}\]|{_uri_character('')}*)(?::[0-9]*)?{_SEGMENTS}"
_ABSOLUTE_PATH = rf"\x2F(?:{_uri_character(':@')}+{_SEGMENTS})?"
_QUERY = _uri_character(r":@\x2F?") + "*"
_TAIL = rf"(?:\?{_QUERY})?(?:#{_QUERY})?"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{_AUTHORITY}|{_ABSOLUTE_PATH}|{_uri_character(':@')}+{_SEGMENTS})?{_TAIL}"
_RELATIVE_URI = f"(?:{_AUTHORITY}|{_ABSOLUTE_PATH}|{_uri_character('@')}+{_SEGMENTS})?{_TAIL}"
_BASE64 = r"(?:[A-Za-z0-9+\x2F]{4})*(?:[A-Za-z0-9+\x2F]{2}==|[A-Za-z0-9+\x2F]{3}=)?"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "email": _EMAIL,
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uri-reference": f"{_URI}|{_RELATIVE_URI}",
    "json-pointer": r"(?:\x2F(?:[^\x2F~]|~[01])*)*",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    # The rest are not JSON Schema's own: pydantic, zod and OpenAPI write them.
    **{f"uuid{version}": _uuid(version) for version in "1345678"},
    "url": _URI,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "base64": _BASE64,
    "byte": _BASE64,
}
LONGEST = {"hostname": 253, "email": 254}
FREE_TEXT = {"binary", "password", "path", "file-path", "directory-path", "text", "textarea", "markdown", "unknown"}
# JSON Schema defines these too, so a validator checks them whatever pattern stands beside them.
UNSUPPORTED = {"idn-email", "idn-hostname", "iri", "iri-reference", "uri-template", "relative-json-pointer", "regex"}
