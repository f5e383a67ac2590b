"""Token files on S3."""

import pytest
from support import s3
from support.tokens import LAYOUTS, documents_for, encoded, ids

import plait

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    yield from s3.serve()


def upload(server, bucket, files):
    proxy, client = server
    client.create_bucket(Bucket=bucket)
    for name, data in files.items():
        client.put_object(Bucket=bucket, Key=f"data/{name}", Body=data)
    proxy.reset()
    return proxy


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tokens_are_fetched_by_range_and_never_cached(layout, server, plait_cache):
    documents, size = documents_for(layout, [1023] * 2048), 2**22
    proxy = upload(server, layout, encoded(layout, documents))

    def opened(**options):
        proxy.reset()
        return plait.read_tokens(f"s3://{layout}/data", storage_options=proxy.options, **options)

    opened(dtype="uint16", length=64)
    assert proxy.sent < size / 16
    opened(**LAYOUTS[layout])
    assert proxy.sent < size / 16 + size * bool({"eos", "bos"} & set(LAYOUTS[layout]))
    dataset = opened(**LAYOUTS[layout])
    assert proxy.sent < 4096  # the listing alone
    assert ids(dataset.skip(1000).take(3)) == documents[1000:1003]
    assert size / 16 < proxy.sent < size / 15  # one block, and its part of the index
    proxy.reset()
    assert ids(dataset) == documents
    assert proxy.sent < 1.02 * size

    cached = {path.name.partition("-")[0]: path.stat().st_size for path in plait_cache.glob("*.plait")}
    assert cached.pop("catalog") < 1024
    assert cached == ({"unpacked": 4 * len(documents) + 8} if layout == "olmo" else {})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lengths_come_from_the_sidecar_where_there_is_one(layout, server):
    documents = documents_for(layout, [1000, 3000] * 64)
    proxy = upload(server, f"lengths-{layout}", encoded(layout, documents))
    dataset = plait.read_tokens(f"s3://lengths-{layout}/data", storage_options=proxy.options, **LAYOUTS[layout])
    proxy.reset()
    assert len(dataset.pack(2000, overflow="truncate")) == sum(min(2000, len(each)) for each in documents) // 2000
    assert (proxy.sent < 16_384) == {"eos", "bos"}.isdisjoint(LAYOUTS[layout])


@pytest.mark.parametrize("name", ["a", "a.idx", "a.bin", "*.idx", "*", ""])
def test_remote_megatron_files_have_the_same_names_as_local_ones(name, server):
    proxy = upload(server, "names", encoded("megatron", [[1, 2], [3]]))
    assert ids(plait.read_tokens(f"s3://names/data/{name}", storage_options=proxy.options)) == [[1, 2], [3]]


@pytest.mark.parametrize("folder", ["", "/data"])
def test_nothing_beside_a_remote_folder_is_asked_for(folder, server):
    proxy = upload(server, "names", encoded("megatron", [[1, 2], [3]]))
    assert len(plait.read_tokens(f"s3://names{folder}", storage_options=proxy.options)) == 2
    assert not [request for request in proxy.requests if "names.idx" in request or "data.idx" in request]
