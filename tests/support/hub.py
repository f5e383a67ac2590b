"""A stand-in for the Hugging Face Hub on loopback, which huggingface_hub's own client talks to.

with Hub() as hub:
    hub.commit("me/pets", {"data/train-00000-of-00001.parquet": data, "README.md": card})
    plait.read("hf://datasets/me/pets", storage_options=hub.options)
"""

import json
import re
import uuid
from urllib.parse import unquote

from support.servers import Server, digest, level, ranged

PAGE = 20  # entries in a page of a listing
_API = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")


class Hub(Server):
    def __init__(self):
        super().__init__()
        self.options = {"endpoint": self.address, "token": False}  # no token is looked up
        self.revisions, self.commits, self.blobs = {}, {}, {}
        self.private, self.gated = {}, {}  # the token that each such repository asks for

    def commit(self, repository, files, revision="main"):
        """Adds or replaces files, deletes those that are None, and gives the commit's hash."""
        revisions, sha = self.revisions.setdefault(repository, {}), digest(uuid.uuid4().bytes)
        self.blobs |= {digest(data): data for data in files.values() if data is not None}
        changes = {name: data is not None and digest(data) for name, data in files.items()}
        tree = {**self.commits.get(revisions.get(revision), {}), **changes}
        self.commits[sha] = {name: blob for name, blob in tree.items() if blob}
        revisions[revision] = revisions[sha] = sha
        return sha

    def error(self, status, code, headers=None):
        return status, {"X-Error-Code": code, **(headers or {})}, json.dumps({"error": code}).encode()

    def answer(self, request):
        if request.route.startswith("/cdn/"):
            return ranged(self.blobs[request.route[5:]], request.headers["Range"], {})
        if not (match := _API.fullmatch(request.route) or _FILE.fullmatch(request.route)):
            return self.error(401, "RepoNotFound")
        repository, action, revision, path = (unquote(part or "") for part in match.groups())
        token = (request.headers["Authorization"] or "").removeprefix("Bearer ")
        if repository not in self.revisions or self.private.get(repository, token) != token:
            return self.error(404 if token else 401, "RepoNotFound")
        if not (sha := self.revisions[repository].get(revision or "main")):
            return self.error(404, "RevisionNotFound")
        if action == "tree":
            return self._listing(request, self.commits[sha], path)
        if action != "resolve":
            return 200, {}, json.dumps({"id": repository, "sha": sha}).encode()
        if self.gated.get(repository, token) != token:
            return self.error(403 if token else 401, "GatedRepo")
        if path not in self.commits[sha]:
            return self.error(404, "EntryNotFound")
        return 302, {"Location": f"{self.address}/cdn/{self.commits[sha][path]}"}, b""

    def _listing(self, request, tree, path):
        files, folders = level(tree, path and f"{path}/")
        if path and not files + folders:
            return self.error(404, "EntryNotFound")
        entries = [{"type": "directory", "path": name[:-1], "oid": "0", "size": 0} for name in folders]
        entries += [{"type": "file", "path": n, "oid": tree[n], "size": len(self.blobs[tree[n]])} for n in files]
        stop = int(request.query.get("cursor", 0)) + PAGE
        more = {"Link": f'<{self.address}{request.route}?cursor={stop}>; rel="next"'} if stop < len(entries) else {}
        return 200, more, json.dumps(entries[stop - PAGE : stop]).encode()
