"""The Hugging Face Hub. Files are listed and read at one commit, and keep the names that the user gave them."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

from plait.errors import ConfigError, import_extra
from plait.io.filesystems import Filesystem, Info

_TIMEOUT = 60  # seconds without a byte


class Hub(Filesystem):
    """huggingface_hub keeps every listing for good. That is right for a commit, which never changes."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._hub = import_extra("huggingface_hub", "hf")
        super().__init__(url, {"use_listings_cache": True, **options})
        self._listing = threading.Lock()  # so that a folder is listed once, however many threads ask

    def pin(self, path: str) -> str | None:
        if path.startswith("buckets/"):  # they have no commits
            return None
        try:
            with self._listing:
                place = self.fs.resolve_path(path)
        except FileNotFoundError as error:
            self.fs.invalidate_cache()  # it would keep this answer too
            raise ConfigError(
                f"The Hub has no such repository or revision as hf://{path}, or it is private. Check the URL, which "
                'is hf://datasets/OWNER/NAME for a data set, or give a token: storage_options={"token": ...}.'
            ) from error
        if re.fullmatch("[0-9a-f]{40}", place.revision):
            return str(place.revision)
        api = self._hub.HfApi(endpoint=self.fs.endpoint, token=self.fs.token)
        asked = {"repo_type": place.repo_type, "revision": place.revision, "expand": ["sha"], "timeout": _TIMEOUT}
        return str(api.repo_info(place.repo_id, **asked).sha)

    def info(self, path: str, commit: str | None = None) -> Info:
        def in_parent(at: str) -> list[Info]:  # older releases' `info` makes a request for each file
            if commit is None or at.endswith(f"@{commit}"):
                return [self.fs.info(at, expand_info=False)]
            return [each for each in self._list(at.rpartition("/")[0]) if each["name"] == at]

        if entries := self._entries(path, commit, in_parent):
            return entries[0]
        raise FileNotFoundError(path)

    def ls(self, folder: str, commit: str | None = None) -> list[Info]:
        return self._entries(folder, commit, self._list)

    def _list(self, folder: str) -> list[Info]:
        return list(self.fs.ls(folder, detail=True, expand_info=False))

    def _entries(self, path: str, commit: str | None, ask: Callable[[str], list[Info]]) -> list[Info]:
        with self._listing:
            if commit is None:
                self.fs.invalidate_cache(path)
                return ask(path)
            place = self.fs.resolve_path(path)
            given = path.rstrip("/").removesuffix(place.path_in_repo).rstrip("/")
            pinned = f"{given.partition('@')[0].removeprefix('models/')}@{commit}"
            try:
                found = ask(f"{pinned}/{place.path_in_repo}".rstrip("/"))
            except Exception as error:
                if not isinstance(error, FileNotFoundError):  # older releases keep the pages that came before it
                    self.fs.invalidate_cache()
                raise
        at = {"repo_type": place.repo_type, "revision": commit, "endpoint": self.fs.endpoint}
        inside = [(each, each["name"].partition(f"@{commit}")[2]) for each in found]
        return [
            {**each, "name": given + name, "download": self._hub.hf_hub_url(place.repo_id, name[1:], **at)}
            for each, name in inside
        ]

    def read(self, file: Info, start: int, end: int) -> bytes:
        """One request, even in a process that has listed nothing. `cat_file` would read 5 MB ahead."""
        if "download" not in file:
            return super().read(file, start, end)
        utils = self._hub.utils
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        headers |= utils.build_hf_headers(token=self.fs.token, library_name="plait")
        reply = utils.get_session().get(file["download"], headers=headers, timeout=_TIMEOUT)
        utils.hf_raise_for_status(reply)
        return bytes(reply.content)

    def _range(self, file: Info, start: int, end: int) -> bytes:
        return bytes(self.fs.cat_file(file["name"], start=start, end=end, cache_type="none"))

    def read_whole(self, path: str, commit: str | None = None) -> bytes:
        file = self.info(path, commit)
        return self.read(file, 0, file["size"]) if file["size"] else b""
