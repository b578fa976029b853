"""This module opens the fsspec file system for a URL, with the credentials and options that were given for it."""

import base64
import functools
from typing import Any

import fsspec

from nirflow.storage.errors import StorageError, UsageError
from nirflow.storage.secrets import Credentials

S3, HTTP = {"s3", "s3a"}, {"http", "https"}
GCS, AZURE = {"gs", "gcs"}, {"abfs", "abfss", "az"}
_EXTRAS = {"s3": S3, "gcs": GCS, "azure": AZURE, "http": HTTP}


def protocol_of(url: str) -> str:
    """Return the protocol of the service at the end of a chain of URLs."""
    return url.rpartition("::")[2].partition("://")[0].lower()


@functools.lru_cache(maxsize=256)
def connect(url: str, credentials: Credentials, pid: int) -> tuple[Any, str]:
    """Return the file system and the URL's path in it. Each process has its own, because none survives a fork."""
    credentials.remember()
    protocol = protocol_of(url)
    options = _options(protocol, credentials)
    options = {protocol: options} if "::" in url else options
    try:
        fs, path = fsspec.core.url_to_fs(url, **options)
    except ImportError as error:
        extra = next((name for name, protocols in _EXTRAS.items() if protocol in protocols), None)
        remedy = f"in nirflow's folder, run: pip install '.[{extra}]'" if extra else str(error)
        raise UsageError(f"the driver for {protocol}:// is missing; {remedy}", url) from None
    except (ValueError, TypeError) as error:
        raise UsageError(str(error), url) from None
    except Exception as error:
        raise StorageError(str(error) or type(error).__name__, url) from None
    return fs, path.rstrip("/")


def _options(protocol: str, given: Credentials) -> dict[str, Any]:
    options: dict[str, Any] = {"use_listings_cache": False}
    if protocol in S3:  # botocore would queue all but ten requests
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"max_pool_connections": 48} | configured
    if protocol in HTTP:
        options["encoded"] = bool(given.query)  # a signature covers the URL as it was spelled
        if given.user or given.password:
            token = base64.b64encode(f"{given.user}:{given.password}".encode()).decode()
            options["headers"] = {"Authorization": f"Basic {token}"}
    elif protocol in AZURE and given.query:
        options["sas_token"] = given.query
    elif given.query:
        raise UsageError(f"{protocol}:// URLs take no query; use fsspec's configuration for such options")
    elif given.user or given.password:
        names = ("key", "secret") if protocol in S3 else ("username", "password")
        options |= {name: value for name, value in zip(names, (given.user, given.password)) if value}
    for name, value in given.options.items():
        are_mappings = isinstance(value, dict) and isinstance(options.get(name), dict)
        options[name] = options[name] | value if are_mappings else value
    return options
