"""Network addresses. Any part but the scheme, host and port may be a secret, and is never shown."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # it is slow to import, and most runs have no address
    from urllib.parse import SplitResult

HIDDEN_HOST = "..."

# Mistyped addresses hold the same secrets as sound ones. A scheme has two letters or more,
# which tells it from a Windows drive.
_ADDRESS = re.compile(
    r"""
      ://
    | ^\W* [a-z][a-z0-9+]+ [:;]+ [/\\]      # rtsp:/host
    | ^\W* (rt|ht)[a-z]{2,3} (:|\W?//)      # rtsp:host and rtsp//host
    | ^ (rtsp|rtmp|http)s? [/\\]            # the same, after `Path` has joined its slashes
    | ^ (?![a-z]:[/\\]) [^/\\]* : .* @      # user:password@host
    | [?&] \w+ =                            # host/video?key=value
    | (pass|passw(or)?d|pwd|token) =        # host/user=me_password=word
    """,
    re.IGNORECASE | re.VERBOSE,
)


def is_address(text: str) -> bool:
    """Whether this was meant as an address, even if it is mistyped."""
    return bool(_ADDRESS.search(text)) and not os.path.exists(text)


def _split(address: str) -> SplitResult | None:
    """None unless it has a host, and a port that is a number if it has one."""
    from urllib.parse import urlsplit

    try:
        parts = urlsplit(address)
        _ = parts.port
    except ValueError:
        return None
    return parts if parts.scheme and parts.hostname else None


def with_quoted_password(address: str) -> str:
    """People type passwords with /, ? or # in them, which by the standard would end the host."""
    from urllib.parse import quote

    scheme, _, rest = address.partition("://")
    if _split(address) or rest.count("@") != 1:
        return address
    credentials, _, place = rest.partition("@")
    return f"{scheme}://{quote(credentials, safe=':%')}@{place}"


def public_name(source: str | os.PathLike[str]) -> str:
    """Of an address, the scheme, host and port. A file's name is returned as it is."""
    text = os.fspath(source)
    if not is_address(text):
        return text
    parts = _split(with_quoted_password(text))
    if not parts:
        return f"{HIDDEN_HOST} (an address)"
    place = parts.netloc.rpartition("@")[2]
    # With a later @, what looks like the host may be part of the password.
    unsure = "@" in parts.path + parts.query + parts.fragment
    if unsure or not re.fullmatch(r"[\w.:\[\]%-]+", place):
        place = HIDDEN_HOST
    return f"{parts.scheme}://{place}"


def without_secrets(message: str, given: Iterable[str]) -> str:
    """`message`, with each of the `given` words that is an address cut down to its public name."""
    for address in sorted(filter(is_address, given), key=len, reverse=True):
        spellings = address, repr(address)[1:-1], with_quoted_password(address), PurePath(address)
        for spelling in spellings:
            message = message.replace(str(spelling), public_name(address))
    return message
