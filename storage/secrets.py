"""This module takes credentials out of URLs, and keeps them out of every message."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

# A password may hold "/" and "@".
_USERINFO = re.compile(r"(?<=://)(?:([^/:@\[]*):([^@]*(?:@[^/@]*(?=@))*)|([^/:@]+))@")
_PORT = re.compile(r"(?!s3a?:)\w+://[^/:@]*:\d*/")  # "host:80/a@b" is a plain path; buckets have no port
_LAST_LINK = re.compile(r".*::(?=\w+://)")  # in "zip://a::s3://b" only the last URL reaches a service
_SECRET_NAME = re.compile("key|secret|token|pass|credential|auth|cookie|connection_string", re.IGNORECASE)
_SHORTEST = 6  # hiding anything shorter would garble ordinary words

_seen: set[str] = set()


@dataclass(frozen=True)
class Credentials:
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    query: str = field(default="", repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, hash=False)
    """These are the caller's `storage_options`, which go to the fsspec driver."""

    def remember(self) -> None:
        """Have `scrub` hide these from now on, in this process."""
        values = [self.user, self.password, self.query, *(value for _, value in parse_qsl(self.query))]
        for value in [*values, *_secrets_in(self.options)]:
            if len(value) >= _SHORTEST:
                _seen.update((value, quote(value), quote(value, safe="")))


def _secrets_in(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets_in(value)
        elif isinstance(value, str) and _SECRET_NAME.search(str(name)):
            yield from (value, value.rpartition(" ")[2])  # as in "Bearer TOKEN"


def split(url: str) -> tuple[str, Credentials]:
    """Split a URL into what may be shown, and its user, password and query."""
    user = password = query = ""
    chain = link[0] if (link := _LAST_LINK.match(url)) else ""
    url = url.removeprefix(chain)
    match = None if _PORT.match(url) else _USERINFO.search(url)
    # In abfs://container@account.dfs.core.windows.net the part before "@" is no secret.
    if match and not (match[3] and url.startswith(("abfs", "az:"))):
        user, password = unquote(match[1] or match[3] or ""), unquote(match[2] or "")
        url = url[: match.start()] + url[match.end() :]
    if url.lower().startswith("http") or re.search(r"\?[^/]*=", url):  # elsewhere "?" is a wildcard
        url, _, query = url.partition("?")
    credentials = Credentials(user, password, query)
    credentials.remember()
    return chain + url, credentials


def scrub(text: str) -> str:
    """Return `text` with every credential seen so far hidden."""
    for secret in sorted(_seen, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
