"""URLs, kept apart from their credentials. The user part and the whole query count as credentials."""

import base64
import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import quote, quote_plus, unquote, unquote_plus

WEB = ("http", "https")

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{1,30}"
_URL = re.compile(rf"\s*((?:{_SCHEME}::)*{_SCHEME})://(.*)", re.DOTALL)
_IN_TEXT = re.compile(rf"""{_SCHEME}://[^\s'"]+""")
_CHAIN = re.compile(rf"::(?={_SCHEME}://)")
# A password that is not escaped may hold any of / ? #. A colon that no port follows gives it away.
_USER = re.compile(r"(?:[^/?#@:\[]*:(?!\d+(?:[/?#]|$))[^@]*@)?(?:[^/?#]*@)?")
_S3_USER = re.compile(r"(?:[^/?#@:]*:[^@]*@)?(?:[^/?#]*@)?")  # a bucket has no port
_AZURE = ("abfs", "abfss", "az", "wasb", "wasbs")  # whose URLs start with `container@account`
_SHORTEST_SECRET = 4


@dataclass(frozen=True, order=True)
class UrlParts:
    """A URL, taken apart. It prints without its credentials."""

    scheme: str
    host: str
    path: str
    user: str = field(default="", repr=False, compare=False)
    query: str = field(default="", repr=False)

    @classmethod
    def of(cls, url: str) -> Self:
        found = _URL.fullmatch(url.with_credentials if isinstance(url, Url) else url)
        assert found
        scheme, rest = found[1].lower(), found[2]
        user = (_S3_USER if scheme.endswith(("s3", "s3a")) else _USER).match(rest)
        assert user
        start = 0 if scheme in _AZURE and ":" not in user[0] else user.end()
        address, _, query = rest[start:].partition("?")
        address = address.partition("#")[0] if scheme in WEB else address
        host, slash, path = address.partition("/")
        return cls(scheme, host, slash + path, rest[:start].removesuffix("@"), query)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}{self.path}"

    def scrub(self, text: str) -> str:
        """A library's message, without these credentials in any of their usual spellings, or those of any URL."""
        values = [self.user, *self.user.split(":", 1), *(pair.split("=", 1)[-1] for pair in self.query.split("&"))]
        plain = {decode(value) for value in values for decode in (str, unquote, unquote_plus)}
        secrets = {encode(value) for value in plain for encode in (str, quote, quote_plus)}
        secrets.add(base64.b64encode(unquote(self.user).encode()).decode())
        text = without_credentials(text)
        for secret in sorted(secrets, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        return text


class Url(str):
    """A URL that reads, compares and serialises as if it had no credentials. They are only in an attribute.

    So no message, record or fingerprint that is made from a config can hold them.
    """

    with_credentials: str

    def __new__(cls, text: str) -> Self:
        text = text.with_credentials if isinstance(text, Url) else text
        links = (str(UrlParts.of(link)) if is_url(link) else link for link in _CHAIN.split(text))
        url = super().__new__(cls, "::".join(links))
        url.with_credentials = text
        return url


def is_url(name: str) -> bool:
    return bool(_URL.fullmatch(name))


def is_chained(url: str) -> bool:
    """Whether it is one of fsspec's URLs within a URL, as `zip://a.csv::s3://bucket/b.zip` is."""
    return bool(_CHAIN.search(url))


def without_credentials(text: str) -> str:
    """A text in which no URL has a user part or a query."""
    return _IN_TEXT.sub(lambda found: str(Url(found[0])), text)
