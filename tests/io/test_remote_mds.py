"""MDS folders on S3."""

import numpy as np
import pytest
from checker import loaders, resumed, run, saved
from support import mds, places
from support.mds import SAMPLES, texts

import plait

pytestmark = pytest.mark.slow


@pytest.fixture
def bucket(server):
    return places.s3_bucket(*server)


def uploaded(bucket, folder):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        bucket.put(f"{folder.name}/{path.relative_to(folder).as_posix()}", path.read_bytes())
    return bucket.url(folder.name)


@pytest.mark.parametrize("name", ["plain", "br", "snappy", "merged"])
def test_a_remote_folder_gives_the_rows_and_takes_the_state_of_its_local_copy(name, bucket):
    remote = plait.read(uploaded(bucket, SAMPLES / name), storage_options=bucket.options)
    assert list(remote) == texts()
    run(ranks := loaders(plait.read(SAMPLES / name).shuffle(), 4, 2), 2)
    assert run(resumed(saved(ranks), remote.shuffle(), 4, 1), 3) == run(ranks, 3)


def test_a_missing_remote_shard_is_refused(bucket):
    url = uploaded(bucket, SAMPLES / "merged")
    bucket.put("merged/2/shard.00000.mds.zstd", None)
    with pytest.raises(plait.DataError, match=r"s3://.*merged/index\.json lists 2/shard\.00000\.mds\.zstd, which is"):
        plait.read(url, storage_options=bucket.options)


@pytest.mark.parametrize("codec", [None, "zstd"])
def test_read_fetches_only_the_start_of_a_shard(codec, bucket, server, tmp_path):
    values = [mds.array(each) for each in np.random.default_rng(0).integers(0, 2**31, (1500, 1000), "int32")]
    folder = mds.write(tmp_path, [mds.shard({"x": ("ndarray:int32", None)}, [[each] for each in values])], codec)
    data = plait.read(uploaded(bucket, folder), storage_options=bucket.options)
    assert server[0].sent < 2**20
    assert list(data.skip(1499)) == list(plait.read(folder).skip(1499))
