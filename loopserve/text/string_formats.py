"""A regex for each of JSON Schema's string formats, written from the RFCs' grammars."""

UNSUPPORTED = frozenset({"regex", "uri-template", "idn-email", "idn-hostname"})
"""Formats of the standard that have no regex here. A name that the standard lacks is only a note."""

_HEX = "[0-9A-Fa-f]"

_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"  # two digits that are a multiple of four, but not 00
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:[Zz]|[+-]{_CLOCK})"  # without leap seconds, which most parsers refuse


def _units(first: str, second: str, third: str) -> str:
    """One or more neighbouring units of a duration, each with its count."""
    from_second = f"[0-9]+{second}(?:[0-9]+{third})?"
    return f"(?:[0-9]+{first}(?:{from_second})?|{from_second}|[0-9]+{third})"


_DURATION = f"P(?:{_units(*'YMD')}(?:T{_units(*'HMS')})?|T{_units(*'HMS')}|[0-9]+W)"

_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _ipv6() -> str:
    """Eight groups, of which `::` stands for at least one, and an IPv4 address for the last two."""
    forms = [f"(?:{_GROUP}:){{6}}(?:{_GROUP}:{_GROUP}|{_IPV4})"]
    for before in range(8):
        head, room = ":".join([_GROUP] * before), 7 - before
        tails = [f"(?:{_GROUP}:){{0,{room - 1}}}{_GROUP}"] * (room > 0)
        tails += [f"(?:{_GROUP}:){{0,{room - 2}}}{_IPV4}"] * (room > 1)
        forms.append(f"{head}::(?:{'|'.join(tails)})?")
    return f"(?:{'|'.join(forms)})"


_LABEL = "[0-9A-Za-z](?:[0-9A-Za-z-]{0,61}[0-9A-Za-z])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = "[0-9A-Za-z!#$%&'*+/=?^_`{|}~-]+"
_POINTER = "(?:/(?:[^/~]|~[01])*)*"


def _uri(letters: str, may_be_relative: bool) -> str:
    def character(more: str) -> str:
        return f"(?:[{letters}0-9._~!$&'()*+,;={more}-]|%{_HEX}{{2}})"

    step = character(":@")
    path = f"(?:/{step}*)*"
    authority = rf"//(?:{character(':')}*@)?(?:\[{_ipv6()}\]|{character('')}*)(?::[0-9]*)?"
    rooted = f"{authority}{path}|/(?:{step}+{path})?"
    start = f"[A-Za-z][0-9A-Za-z+.-]*:(?:{rooted}|{step}+{path})?"
    if may_be_relative:
        start = f"(?:{start}|{rooted}|{character('@')}+{path})?"
    return rf"{start}(?:\?{character(':@/?')}*)?(?:#{character(':@/?')}*)?"


_INTERNATIONAL = r"A-Za-z\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\U00010000-\U0003fffd"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": _DURATION,
    "email": rf"{_ATOM}(?:\.{_ATOM})*@(?:{_HOSTNAME}|\[{_IPV4}\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _uri("A-Za-z", may_be_relative=False),
    "uri-reference": _uri("A-Za-z", may_be_relative=True),
    "iri": _uri(_INTERNATIONAL, may_be_relative=False),
    "iri-reference": _uri(_INTERNATIONAL, may_be_relative=True),
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})",
}
