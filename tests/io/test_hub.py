"""hf://, beyond the suite that all filesystems share."""

import time

import pytest
from support import tokens
from support.files import encoded, jsonl, output, sample, start, state_of
from support.hub import Hub

import plait
from plait.io import remote

pytestmark = pytest.mark.slow

URL = "hf://datasets/me/pets"


@pytest.fixture
def hub():
    with Hub() as hub:
        hub.read = lambda url=URL, **options: plait.read(url, storage_options={**hub.options, **options})
        yield hub


@pytest.mark.parametrize(
    ("revision", "written"),
    [("v1.0", "v1.0"), ("refs/pr/3", "refs/pr/3"), ("refs/convert/parquet",) * 2, ("a/branch", "a%2Fbranch")],
)
def test_a_url_may_name_a_revision(hub, revision, written):
    hub.commit("me/pets", {"data/a.jsonl": jsonl(sample(1))})
    hub.commit("me/pets", {"data/a.jsonl": jsonl(sample(2))}, revision)
    for path in "", "/data", "/data/a.jsonl", "/*/*.jsonl":
        assert list(hub.read(f"{URL}@{written}{path}")) == sample(2)
    assert list(hub.read()) == sample(1)


def test_a_state_outlives_commits_that_spare_its_files_and_else_resumes_at_its_commit(hub):
    first = hub.commit("me/pets", {"a.jsonl": jsonl(sample(20))})
    state = state_of(hub.read())
    hub.commit("me/pets", {"README.md": b"Pets", ".gitattributes": b"*.parquet filter=lfs"})
    hub.reset()
    plait.Loader(hub.read(), 8).load_state_dict(state)
    assert not [request for request in hub.requests if request.endswith("/a.jsonl")]  # nor is it scanned again
    hub.commit("me/pets", {"a.jsonl": jsonl(sample(20, 100))})
    with pytest.raises(plait.StateError):
        plait.Loader(hub.read(), 8).load_state_dict(state)
    loader = plait.Loader(hub.read(f"{URL}@{first}"), 8, format="python")
    loader.load_state_dict(state)
    assert next(iter(loader))["id"] == list(range(8))


def test_all_paths_of_a_read_see_one_commit_and_share_its_listing(hub):
    def commit(first):
        hub.commit("me/pets", {f"data/{i}.parquet": encoded(sample(1, first + i), "parquet") for i in range(50)})

    commit(0)
    hub.fault = lambda request: commit(100) if "/tree/" in request.path else None
    assert list(hub.read([f"{URL}/data/{i}.parquet" for i in range(50)])) == sample(50)
    assert len([request for request in hub.requests if request.startswith("/api/")]) < 8
    assert list(hub.read(f"{URL}/data")) == sample(50, 100)


def test_files_keep_the_names_that_the_user_gave(hub):
    hub.commit("me/pets", {"data/a.jsonl": jsonl(sample(1))})
    with plait.Loader(hub.read(), 1) as loader:
        next(iter(loader))
        assert f"{URL}/data/a.jsonl" in str(loader.trace())


def test_token_files_and_uploaded_caches_are_read(hub, tmp_path):
    cache = plait.from_rows(sample(30)).cache(tmp_path / "cache")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    hub.commit("me/pets", {str(path.relative_to(tmp_path)): path.read_bytes() for path in files})
    hub.commit("me/pets", tokens.encoded("megatron", [[1, 2], [3]]))
    assert state_of(hub.read(f"{URL}/cache")) == state_of(cache)
    assert list(hub.read(f"{URL}/cache")) == sample(30)
    assert tokens.ids(plait.read_tokens(f"{URL}/a", storage_options=hub.options)) == [[1, 2], [3]]


def test_a_repository_that_cannot_be_found_says_what_to_try(hub):
    hub.commit("me/pets", {"a.jsonl": jsonl(sample(2))})
    hub.private["me/pets"] = "dummy"
    for url, token in (URL, False), ("hf://me/pets", "dummy"), (f"{URL}@v2", "dummy"), (f"{URL}2", "dummy"):
        with pytest.raises(plait.ConfigError, match=r'hf://datasets/OWNER/NAME .* storage_options=\{"token"'):
            hub.read(url, token=token)
    assert list(hub.read(token="dummy")) == sample(2)
    hub.commit("me/pets2", {"a.jsonl": jsonl(sample(3))})
    assert list(hub.read(f"{URL}2", token="dummy")) == sample(3)


def test_a_gated_repository_is_denied_at_once(hub):
    hub.commit("me/pets", {"a.jsonl": jsonl(sample(2))})
    hub.gated["me/pets"] = "dummy"
    for token in False, "another":
        with pytest.raises(plait.DataError, match=r"(?s)a\.jsonl is denied.*gated.*storage_options"):
            hub.read(token=token)
    assert len([request for request in hub.requests if "/resolve/" in request]) == 2
    assert list(hub.read(token="dummy")) == sample(2)


@pytest.mark.parametrize("route", ["/resolve/", "/api/"])
@pytest.mark.parametrize("header", [{"RateLimit": '"resolvers";r=0;t=1'}, {"Retry-After": "1"}])
def test_a_rate_limit_is_waited_out_with_a_warning(hub, route, header):
    hub.commit("me/pets", {"a.jsonl": jsonl(sample(2))})
    times = []

    def limit(request):
        if route in request.path:
            times.append(time.monotonic())
            return (429, "TooManyRequests", header) if times[-1] < times[0] + 1 else None

    hub.fault = limit
    with pytest.warns(UserWarning, match="limits the rate of requests.*token"):
        assert list(hub.read()) == sample(2)
    assert sum(each < times[0] + 1 for each in times) == 1


def test_a_rate_limit_that_stays_is_an_error(hub, monkeypatch):
    hub.commit("me/pets", {f"{i}.jsonl": jsonl(sample(8, 8 * i)) for i in range(2)})
    data, waits = hub.read(), []
    hub.fault = lambda request: (429, "TooManyRequests", {"Retry-After": "86400"})
    monkeypatch.setattr(remote, "_sleep", waits.append)
    with (
        pytest.warns(UserWarning, match="limits the rate"),
        pytest.raises(plait.DataError, match=r"(?s)10 times.*token"),
    ):
        list(data)
    assert {int(wait) for wait in waits} == {300}


def test_a_split_of_a_repository_is_chosen_and_no_other_is_fetched(hub):
    shards = {"train-00000-of-00002": sample(2), "train-00001-of-00002": sample(2, 2), "test-00000-of-00001": sample(1)}
    files = {f"data/{name}.parquet": encoded(rows, "parquet") for name, rows in shards.items()}
    commit = hub.commit("me/pets", {**files, "README.md": b"Pets", ".gitattributes": b"*.parquet filter=lfs"})
    for url in URL, f"{URL}/", f"{URL}@{commit}", f"{URL}/data":
        with pytest.raises(plait.ConfigError, match="holds the splits test, train"):
            hub.read(url)
        assert list(plait.read(url, split="train", storage_options=hub.options)) == sample(4)
    assert not [request for request in hub.requests if "test-00000" in request]
    hub.commit("me/test-set", {"train.jsonl": jsonl(sample(3)), "dev.jsonl": jsonl(sample(1))}, "refs/pr/3")
    for path in "", "/*.jsonl":
        url = f"hf://datasets/me/test-set@refs/pr/3{path}"
        assert list(plait.read(url, split="validation", storage_options=hub.options)) == sample(1)


def test_offline_mode_is_not_blamed_on_the_credentials(hub):
    hub.commit("me/pets", {"a.jsonl": jsonl(sample(1))})
    code = f"""
        import plait, pytest
        with pytest.raises(plait.PlaitError) as raised:
            plait.read({URL!r}, storage_options={hub.options})
        print(raised.value)
    """
    message = output(start(code, HF_HUB_OFFLINE="1"))  # huggingface_hub reads the variable once, when imported
    assert "HF_HUB_OFFLINE" in message and "credentials" not in message
