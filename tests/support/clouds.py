"""Stand-ins for Google Cloud Storage and Azure Blob Storage: as much of their REST APIs as gcsfs and adlfs use here."""

import base64
import itertools
import json
import re
from urllib.parse import unquote
from xml.sax.saxutils import escape

from support.servers import Server, level, ranged


class Objects(Server):
    """One bucket, which keeps every version of its objects."""

    def __init__(self):
        super().__init__()
        self.latest, self.versions, self._numbers = {}, {}, itertools.count(1000)

    def put(self, key, data):
        number = str(next(self._numbers))
        self.versions[key, number], self.latest[key] = data, number
        return number

    def create(self, key, data, exclusive):
        with self.lock:
            return None if exclusive and key in self.latest else self.put(key, data)


class Gcs(Objects):
    def __init__(self):
        super().__init__()
        self.options = {"endpoint_url": self.address, "token": "anon", "project": "tests"}
        self.metageneration = 1  # raise it, as a change of the objects' storage class or access list does

    def error(self, status, code, headers=None):
        return status, headers or {}, json.dumps({"error": {"code": status, "message": code}}).encode()

    def _entry(self, key, number):
        size, etag = str(len(self.versions[key, number])), f"{number}-{self.metageneration}"
        return {"bucket": "bucket", "name": key, "size": size, "generation": number, "etag": etag}

    def answer(self, request):
        query, key = request.query, unquote(request.route.partition("/b/bucket/o")[2][1:])
        if request.command == "POST":
            boundary = re.search('boundary="(.*)"', request.headers["Content-Type"])[1].encode()
            head, data = (part.split(b"\n\n", 1)[1] for part in request.body.split(b"\n--" + boundary)[:2])
            key = json.loads(head)["name"]
            number = self.create(key, data, query.get("ifGenerationMatch") == "0")
            return (200, {}, json.dumps(self._entry(key, number)).encode()) if number else self.error(412, "Exists")
        if request.route.endswith("/b/bucket"):
            return 200, {}, b'{"name": "bucket"}'
        if not key:
            latest = dict(self.latest)
            keys, folders = level(latest, query.get("prefix", ""), query.get("delimiter"))
            items = [self._entry(key, latest[key]) for key in keys]
            return 200, {}, json.dumps({"kind": "storage#objects", "items": items, "prefixes": folders}).encode()
        if (key, number := query.get("generation") or self.latest.get(key)) not in self.versions:
            return self.error(404, "No such object")
        if request.command == "DELETE":
            del self.latest[key]
            return 204, {}, b""
        if query.get("ifGenerationMatch", number) != number:
            return self.error(412, "Precondition failed")
        if query.get("alt") == "media":
            return ranged(self.versions[key, number], request.headers["Range"], {})
        return 200, {}, json.dumps(self._entry(key, number)).encode()


class Azure(Objects):
    """Like Azure, it quotes an ETag in a header and not in a listing."""

    MODIFIED = "Mon, 01 Jan 2024 00:00:00 GMT"

    def __init__(self):
        super().__init__()
        account = f"AccountName=tests;AccountKey={base64.b64encode(b'dummy').decode()}"
        self.options = {"connection_string": f"{account};BlobEndpoint={self.address}/tests"}

    def error(self, status, code, headers=None):
        return super().error(status, code, {"x-ms-error-code": code, "Content-Type": "application/xml"})

    def answer(self, request):
        query, key = request.query, unquote(request.route.partition("/bucket")[2][1:])
        if query.get("comp") == "list":
            return 200, {"Content-Type": "application/xml"}, self._listing(query).encode()
        if not key:
            return 200, {"ETag": '"0x0"', "Last-Modified": self.MODIFIED}, b""
        if request.command == "PUT":
            number = self.create(key, request.body, request.headers["If-None-Match"] == "*")
            return (201, {"ETag": f'"0x{number}"'}, b"") if number else self.error(409, "BlobAlreadyExists")
        if (key, number := query.get("versionid") or self.latest.get(key)) not in self.versions:
            return self.error(404, "BlobNotFound")
        if request.command == "DELETE":
            del self.latest[key]
            return 202, {}, b""
        headers = {"ETag": f'"0x{number}"', "Last-Modified": self.MODIFIED, "x-ms-blob-type": "BlockBlob"}
        if request.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            return self.error(412, "ConditionNotMet")
        return ranged(self.versions[key, number], request.headers["x-ms-range"], headers)

    def _listing(self, query):
        latest = dict(self.latest)
        keys, folders = level(latest, query.get("prefix", ""), query.get("delimiter"))
        blobs = "".join(
            f"<Blob><Name>{escape(key)}</Name><Properties><Etag>0x{latest[key]}</Etag><BlobType>BlockBlob</BlobType>"
            f"<Content-Length>{len(self.versions[key, latest[key]])}</Content-Length></Properties></Blob>"
            for key in keys
        )
        blobs += "".join(f"<BlobPrefix><Name>{escape(folder)}</Name></BlobPrefix>" for folder in folders)
        return (
            f'<EnumerationResults ServiceEndpoint="{self.address}/tests" ContainerName="bucket">'
            f"<Blobs>{blobs}</Blobs><NextMarker/></EnumerationResults>"
        )
