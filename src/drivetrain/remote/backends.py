"""The fsspec file system behind a URL."""

from typing import Any
from urllib.parse import unquote

from drivetrain.errors import first_line
from drivetrain.remote.retries import RemoteError
from drivetrain.remote.urls import WEB, UrlParts

_S3 = ("s3", "s3a")
_EXTRAS = dict.fromkeys(_S3, "s3") | dict.fromkeys(WEB, "http")
_SILENT_SECONDS = 30


def connect(url: UrlParts) -> tuple[Any, str]:
    """The file system, and its name for the file. fsspec keeps the former for the next call from this process."""
    import fsspec

    if url.scheme not in fsspec.available_protocols() and url.scheme not in fsspec.registry:
        raise RemoteError(f"cannot use {url}: fsspec knows no protocol {url.scheme}")
    try:
        kind = fsspec.get_filesystem_class(url.scheme)
    except ImportError as error:
        extra = _EXTRAS.get(url.scheme)
        advice = f"install it with: pip install 'drivetrain[{extra}]'" if extra else first_line(error)
        raise RemoteError(f"cannot use {url} without fsspec's back end for {url.scheme}; {advice}") from None
    user = f"{url.user}@" if url.user else ""
    if url.scheme in WEB:
        return _web(kind), f"{url.scheme}://{user}{url.host}{url.path}{'?' if url.query else ''}{url.query}"
    if url.scheme in _S3:
        return _s3(kind, url), f"{url.host}{url.path}"
    return fsspec.url_to_fs(f"{url.scheme}://{user}{url.host}{url.path}", **_options(url))


def disconnect(system: Any) -> None:
    """After a failure, drops a file system that is one connection, as FTP's and SFTP's are."""
    if not system.async_impl:
        type(system).clear_instance_cache()


def _options(url: UrlParts) -> dict[str, Any]:
    """The file system's arguments. Off the web, those in a query are, as in `s3://bucket/key?anon=true`."""
    pairs = (pair.partition("=") for pair in url.query.split("&") if pair)
    options = {name: {"true": True, "false": False}.get(value.lower(), unquote(value)) for name, _, value in pairs}
    return {"use_listings_cache": False} | options


def _web(kind: Any) -> Any:
    from aiohttp import ClientTimeout
    from fsspec.config import conf

    timeout = ClientTimeout(total=None, sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
    given = conf.get("http", {})
    client = {"timeout": timeout, "trust_env": True} | given.get("client_kwargs", {})
    return kind(client_kwargs=client, headers=given.get("headers", {}) | {"Accept-Encoding": "identity"})


def _s3(kind: Any, url: UrlParts) -> Any:
    """S3, with few of its own retries, which would hide an outage for minutes before ours could report it."""
    from fsspec.config import conf

    key, _, secret = url.user.partition(":")
    credentials = {"key": unquote(key), "secret": unquote(secret)} if url.user else {}
    client = {"retries": {"total_max_attempts": 1}} | conf.get("s3", {}).get("config_kwargs", {})
    system = kind(**{"config_kwargs": client} | credentials | _options(url))
    system.retries = 2
    return system
