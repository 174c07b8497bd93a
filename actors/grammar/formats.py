"""Regexes for formats. llguidance knows them only inside JSON strings, and knows no leap years."""

_YEAR = "(000[1-9]|00[1-9][0-9]|0[1-9][0-9]{2}|[1-9][0-9]{3})"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
DATE = (
    f"{_YEAR}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    f"|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29"
)
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_HOST = r"[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*(\.[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*)*"
_URI_PART = r"([-a-zA-Z0-9._~:/?@!$&'()*+,;=]|%[0-9a-fA-F]{2})*"
ENFORCED = {
    *("date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
}
"""Those that llguidance knows. Any other is an annotation."""
FORMATS = {
    "date": DATE,
    "time": _TIME,
    "date-time": f"({DATE})T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "hostname": _HOST,
    "email": rf"[-a-zA-Z0-9_+]+(\.[-a-zA-Z0-9_+]+)*@{_HOST}",
    "uri": rf"[a-zA-Z][-a-zA-Z0-9+.]*:{_URI_PART}(#{_URI_PART})?",
}
