"""What the tests of cache(), prepare and index share."""

import json
import os
import random
import subprocess
import sys
import uuid
from pathlib import Path

from support import s3


def corpus(folder, rows=3000, files=3):
    rng = random.Random(rows)
    Path(folder).mkdir(parents=True)
    for file in range(files):
        ids = range(rows * file // files, rows * (file + 1) // files)
        lines = (json.dumps({"id": id, "text": f"{id}:" + "abcdé"[id % 5] * rng.randrange(120)}) for id in ids)
        Path(folder, f"part-{file}.jsonl").write_text("\n".join(lines))
    return Path(folder)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def command(*arguments, env=None, status=0):
    """Runs `plait`. Gives its JSON if it ends well, and else what it says."""
    done = subprocess.run(
        [sys.executable, "-m", "plait", *map(str, arguments), "--json"],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stderr if status else json.loads(done.stdout)


class Bucket:
    def __init__(self, server):
        proxy, self.client = server
        self.name, self.options = uuid.uuid4().hex, {"endpoint_url": f"http://127.0.0.1:{proxy.upstream}"}
        self.url, self.env = f"s3://{self.name}", {"FSSPEC_S3": json.dumps(self.options)}
        self.client.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def contents(self, prefix):
        keys = [each["Key"] for each in self.client.list_objects_v2(Bucket=self.name, Prefix=prefix)["Contents"]]
        return {key[len(prefix) :]: self.client.get_object(Bucket=self.name, Key=key)["Body"].read() for key in keys}


def serve_s3():
    yield from s3.serve()
