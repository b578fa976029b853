"""This module is any fsspec file system. Its requests are concurrent, and are retried when that can help."""

import os
import posixpath
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from nirflow.storage.errors import StorageError, UsageError
from nirflow.storage.files.drivers import AZURE, GCS, HTTP, S3, connect, protocol_of
from nirflow.storage.files.ranges import fetch_all
from nirflow.storage.files.retry import http_status, retried
from nirflow.storage.files.volume import Bytes, R, Range, Stat, T
from nirflow.storage.limits import MIB
from nirflow.storage.secrets import Credentials

_ATOMIC = S3 | GCS | AZURE | {"memory"}  # here an upload appears whole or not at all
_VERSIONS = ("ETag", "etag", "generation", "mtime", "LastModified", "Last-Modified", "modify", "created")


@dataclass(frozen=True)
class RemoteVolume:
    """This is the file system behind `url`, which is without its credentials."""

    url: str
    credentials: Credentials
    remote = True

    @property
    def protocol(self) -> str:
        return protocol_of(self.url)

    @property
    def is_http(self) -> bool:
        return self.protocol in HTTP and "::" not in self.url

    @property
    def fs(self) -> Any:
        return connect(self.url, self.credentials, os.getpid())[0]

    @property
    def root(self) -> str:
        """This is the path that `url` itself names."""
        return connect(self.url, self.credentials, os.getpid())[1]

    def address(self, path: str) -> str:
        """Name the service in one way, whichever of its protocols the URL has."""
        service = next((min(names) for names in (S3, GCS, AZURE) if self.protocol in names), self.protocol)
        place = self.show(path).partition("://")[2]
        return place if service in ("file", "local") else f"{service}://{place.lstrip('/')}"

    def show(self, path: str) -> str:
        before, found, after = self.url.partition(self.root.lstrip("/") or "\0")
        return before + path.lstrip("/") + after.rstrip("/") if found else self.fs.unstrip_protocol(path)

    def stat(self, path: str) -> Stat | None:
        if self.is_http and path.lower().endswith(".zarr"):  # a web server would not say so
            return Stat(is_folder=True)
        try:
            return _stat_of(self._call("info", path))
        except FileNotFoundError:
            return None

    def children(self, path: str) -> dict[str, Stat]:
        try:
            return _relative(path, self._call("ls", path, detail=True))
        except (FileNotFoundError, NotADirectoryError):
            return {}

    def files(self, path: str) -> dict[str, Stat]:
        found = _relative(path, self._call("find", path, detail=True).values())
        return {name: info for name, info in found.items() if not info.is_folder}

    def read(self, path: str) -> bytes:
        # With no range and its default concurrency, s3fs asks for the size first.
        return bytes(self._call("cat_file", path, **self._on_s3(max_concurrency=1)))

    def ranges(self, wanted: Sequence[Range]) -> Iterator[Bytes]:
        return fetch_all(self._fetch, wanted)

    def create(self, path: str, parts: Sequence[Bytes], scratch: str | None = None) -> bool:
        data = b"".join(parts)
        return self._put(path, lambda to, **more: self._call("pipe_file", to, data, **more), overwrite=False)

    def replace(self, path: str, parts: Sequence[Bytes], scratch: str, seen: Stat | None = None) -> None:
        data = b"".join(parts)
        # s3fs uploads in parts from 100 MiB on, and takes no condition for those.
        guard = self._on_s3(IfMatch=seen.version) if seen and len(data) < 100 * MIB else {}
        self._put(path, lambda to: self._call("pipe_file", to, data, **guard), overwrite=True)

    def publish(self, local: str, path: str, overwrite: bool) -> bool:
        # s3fs would hold 500 MiB of parts at a time, and takes at most 10,000 of them.
        part = max(8 * MIB, os.path.getsize(local) // 9000)
        parts = self._on_s3(chunksize=part, max_concurrency=max(1, 32 * MIB // part))

        def upload(to: str, **more: Any) -> None:
            self._request(to, lambda: self.fs.put_file(local, to, **parts, **more))

        return self._put(path, upload, overwrite)

    def copy(self, source: str, path: str, seen: Stat) -> None:
        """Copy within the store, without the bytes passing through here where the service can."""
        if self.protocol not in _ATOMIC:
            return self.replace(path, [self.read(source)], scratch="")
        with suppress(FileExistsError):  # no longer as seen; the caller checks what has arrived
            self._request(source, lambda: self.fs.cp_file(source, path, **self._on_s3(CopySourceIfMatch=seen.version)))

    def download(self, path: str, local: str) -> None:
        self._call("get_file", path, local)

    def serves_ranges(self, path: str) -> bool:
        """Tell whether the server honours ranges. Some answer a request for a few bytes with the whole file."""
        if not self.is_http:
            return True
        headers = self.fs.kwargs.get("headers", {}) | {"Range": "bytes=0-0"}

        def probe() -> bool:
            with self.fs.open(self._signed(path), block_size=0, size=1, headers=headers) as stream:
                return len(stream.read(2)) == 1

        return self._request(path, probe)

    def make_folder(self, path: str, parents: bool = False) -> None:
        if self.protocol not in _ATOMIC:
            self._call("makedirs", path, exist_ok=True)

    def delete(self, path: str, seen: Stat | None = None) -> None:
        with suppress(FileNotFoundError, FileExistsError):
            if seen and (guard := self._on_s3(IfMatch=seen.version)):
                bucket, key, _ = self.fs.split_path(path)
                with suppress(_Unsupported):
                    self._request(path, lambda: self.fs.call_s3("delete_object", Bucket=bucket, Key=key, **guard))
                    return
            self._call("rm_file", path)

    def prune(self, path: str) -> None:
        for name, info in self.children(path).items() if self.protocol not in _ATOMIC else ():
            if info.is_folder:
                self.prune(f"{path}/{name}")
        self.remove_folder(path)

    def remove_folder(self, path: str) -> None:
        if self.protocol not in _ATOMIC:
            with suppress(OSError, StorageError):
                self._call("rmdir", path)

    def flush(self, paths: Sequence[str]) -> None:
        """Do nothing, because a finished upload is already durable."""

    def each(self, request: Callable[[T], R], items: Iterable[T]) -> list[R]:
        if len(items := list(items)) < 2:
            return list(map(request, items))
        with ThreadPoolExecutor(16) as pool:
            try:
                return list(pool.map(request, items))
            finally:
                pool.shutdown(cancel_futures=True)

    def _fetch(self, span: Range) -> bytes:
        path, start, stop = span
        if start == stop:
            return b""
        try:
            data: bytes = self._call("cat_file", path, start=start, end=stop)
        except _PastTheEnd:
            return b""
        return data[start:stop] if len(data) > stop - start else data  # see `serves_ranges`

    def _put(self, path: str, upload: Callable[..., object], overwrite: bool) -> bool:
        if self.is_http:
            raise UsageError("HTTP can be a source, but not a target", self.show(path))
        try:
            if self.protocol in _ATOMIC:
                upload(path) if overwrite else upload(path, mode="create")
                return True
            draft = f"{posixpath.dirname(path)}/.draft-{uuid.uuid4().hex}"
            self.make_folder(posixpath.dirname(path))
            upload(draft)
            if not overwrite and self.stat(path):
                self.delete(draft)
                return False
            self._call("mv", draft, path)
        except FileExistsError:
            if overwrite:
                raise
            return False
        except FileNotFoundError:
            bucket = path.lstrip("/").partition("/")[0]
            if self.protocol in S3 | GCS | AZURE and not self.stat(bucket):
                raise StorageError(f"the bucket {bucket} does not exist; create it first", self.show(bucket)) from None
            raise
        return True

    def _on_s3(self, **options: Any) -> dict[str, Any]:
        return options if self.protocol in S3 and "::" not in self.url else {}

    def _signed(self, path: str) -> str:
        return f"{path}?{self.credentials.query}" if self.is_http and self.credentials.query else path

    def _call(self, method: str, path: str, *arguments: Any, **options: Any) -> Any:
        return self._request(path, lambda: getattr(self.fs, method)(self._signed(path), *arguments, **options))

    def _request(self, path: str, request: Callable[[], R]) -> R:
        """Make a request, with retries. A driver's error may quote a signed URL, so it is not chained to ours."""
        try:
            return retried(request)
        except Exception as error:
            status = http_status(error)
            if isinstance(error, FileExistsError) or status == 412:
                raise FileExistsError(0, "changed by another writer", self.show(path)) from None
            if status == 416:
                raise _PastTheEnd("the file is shorter than expected", self.show(path)) from None
            if status == 501:
                raise _Unsupported("the service does not support this request", self.show(path)) from None
            # fsspec's HTTP driver calls every failure "not found".
            cause = error.__cause__ if self.is_http and error.__cause__ else error
            if status == 404 or isinstance(cause, FileNotFoundError | KeyError):
                raise FileNotFoundError(0, "not found", self.show(path)) from None
            reason = f"HTTP status {status}" if self.is_http and status else str(cause) or type(cause).__name__
            raise StorageError(reason, self.show(path)) from None


class _PastTheEnd(StorageError):
    pass


class _Unsupported(StorageError):
    pass


def _relative(folder: str, listed: Iterable[dict[str, Any]]) -> dict[str, Stat]:
    prefix = folder.strip("/") + "/" if folder.strip("/") else ""
    found: dict[str, Stat] = {}
    for info in listed:
        if (path := info["name"].strip("/")).startswith(prefix):
            name, stat = path.removeprefix(prefix), _stat_of(info)
            found[name] = _both(found[name], stat) if name in found else stat
    return found


def _both(one: Stat, other: Stat) -> Stat:
    """Describe a name that is both a file and a folder in an object store. An empty file only marks the folder."""
    if one.is_folder == other.is_folder:
        return other
    file = other if one.is_folder else one
    return replace(file, flaw="a file and a folder have this name; rename one") if file.size else Stat(is_folder=True)


def _stat_of(info: dict[str, Any]) -> Stat:
    if info["type"] == "directory" or info["name"].endswith("/"):
        return Stat(is_folder=True)
    if info.get("size") is None:
        raise StorageError("the server does not say how large the file is")
    version = next((str(info[key]) for key in _VERSIONS if info.get(key)), "")
    modified = next((info[key] for key in ("LastModified", "last_modified", "mtime") if key in info), None)
    seconds = modified.timestamp() if isinstance(modified, datetime) else modified
    return Stat(False, info["size"], version, seconds if isinstance(seconds, float | int) else None)
