"""The object stores: S3, Google Cloud Storage and Azure. Their folders are only the beginnings of keys.

An empty object of a folder's name counts as that folder. If it has content, `name` is the object and `name/` the
folder. A folder or glob that would take in a key with `//` is refused. Each range is one request, which also checks the
object's version.
"""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from plait.errors import import_extra
from plait.io.failures import reply_of
from plait.io.filesystems import Changed, Filesystem, Info, versions

CONNECTIONS = 128


class Bucket(Filesystem):
    def behind_two_slashes(self, folder: str, listed: list[Info]) -> list[str]:
        # They show as a folder of the folder's own name.
        if not any(each["type"] == "directory" and each["name"].rstrip("/") == folder for each in listed):
            return []
        return [key for key in self._keys_after_a_slash(folder) if key.startswith(f"{folder}//")]

    def _keys_after_a_slash(self, folder: str) -> list[str]:
        return list(self.fs.find(folder, prefix="/"))


class S3(Bucket):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        import fsspec

        import_extra("s3fs", "s3")
        defaults = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}}
        # botocore would otherwise compose its user agent and check its arguments for every request.
        defaults |= {"user_agent": "plait", "parameter_validation": False}
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs") or {}
        config = {**defaults, **configured, **(options.get("config_kwargs") or {})}
        super().__init__(url, {**options, "config_kwargs": config})
        self.fs.retries = 1
        # Some releases of s3fs send requester_pays with only some requests.
        self.fs.s3_additional_kwargs = {**self.fs.req_kw, **self.fs.s3_additional_kwargs}
        self.fs.connect()

    def read(self, file: Info, start: int, end: int) -> bytes:
        """`cat_file` hides the reply's ETag, and asking for it apart would double the requests."""
        from fsspec.asyn import sync

        if not (etag := versions(file).get("ETag")):
            return super().read(file, start, end)
        bucket, key, version = self.fs.split_path(file["name"])
        extra = {"VersionId": version} if version else {}
        try:
            reply = self.fs.call_s3("get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{end - 1}", **extra)
        except OSError as error:
            if reply_of(error).status == 416:  # it has shrunk
                raise Changed from None
            raise

        async def body() -> bytes:
            try:
                if versions(reply).get("ETag", etag) != etag:
                    raise Changed
                return bytes(await reply["Body"].read())
            finally:
                reply["Body"].close()

        return bytes(sync(self.fs.loop, body))


class Gcs(Bucket):
    def read(self, file: Info, start: int, end: int) -> bytes:
        """One request, which the server refuses unless the object still has the generation that was listed."""
        if not (generation := versions(file).get("generation")):
            return super().read(file, start, end)
        url, headers = self.fs.url(file["name"]), {"Range": f"bytes={start}-{end - 1}"}
        try:
            return bytes(self.fs.call("GET", url, headers=headers, ifGenerationMatch=generation)[1])
        except FileExistsError:  # gcsfs's word for "precondition failed"
            raise Changed from None
        except Exception as error:
            if isinstance(error, ValueError) or reply_of(error).status == 400:  # a zonal bucket is read over gRPC
                return super().read(file, start, end)
            raise


class Azure(Bucket):
    """adlfs leaves out what lies behind two slashes, or under the name of a blob, so this lists through its client."""

    def ls(self, folder: str, commit: str | None = None) -> list[Info]:
        return self._walk(f"{folder.rstrip('/')}/") if folder else super().ls(folder)

    def read(self, file: Info, start: int, end: int) -> bytes:
        """One request, which the server refuses unless the blob still has the ETag that was listed."""
        from fsspec.asyn import sync

        if not (etag := versions(file).get("etag")):
            return super().read(file, start, end)
        container, name, version = self.fs.split_path(file["name"])
        options = {"etag": f'"{etag}"', "match_condition": import_module("azure.core").MatchConditions.IfNotModified}
        options |= {"max_concurrency": self.fs.max_concurrency, **getattr(self.fs, "_timeout_kwargs", {})}

        async def download() -> bytes:
            async with self.fs.service_client.get_blob_client(container, name) as client:
                reply = await client.download_blob(start, end - start, version_id=version, **options)
                return bytes(await reply.readall())

        try:
            return bytes(sync(self.fs.loop, download))
        except Exception as error:
            if reply_of(error).status in (412, 416):
                raise Changed from None
            raise

    def _keys_after_a_slash(self, folder: str) -> list[str]:
        return [each["name"] for each in self._walk(f"{folder}//")]

    def _walk(self, prefix: str) -> list[Info]:
        from fsspec.asyn import sync

        container, _, start = prefix.partition("/")

        def entry(blob: Any) -> Info:
            marks = {key.lower(): value for key, value in (blob.get("metadata") or {}).items()}
            if blob.get("size") is None:
                return {"name": f"{container}/{blob.name[:-1]}", "type": "directory"}
            kind = "directory" if "true" in (marks.get("hdi_isfolder"), marks.get("is_directory")) else "file"
            return {"name": f"{container}/{blob.name}", "type": kind, "size": blob.size, "etag": blob.etag}

        async def entries() -> list[Info]:
            async with self.fs.service_client.get_container_client(container) as client:
                return [entry(blob) async for blob in client.walk_blobs(start or None, include=["metadata"])]

        return list(sync(self.fs.loop, entries))
