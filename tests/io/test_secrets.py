"""No password, signature or key is printed or written, and reading goes on when one is renewed."""

import base64
import json
import traceback
import warnings
from pathlib import Path

import msgspec
import pytest
import xxhash
import yaml
from support import places, servers
from support.commands import cli  # noqa: F401
from support.files import batches, encoded, jsonl, sample, state_of
from support.places import on

import plait
from plait.prepare import places as side_files

pytestmark = pytest.mark.slow

SECRET, RENEWED = "hunter2abcd", "hunter3efgh"
FORMS = {
    "password": "http://me:{secret}@{host}/{path}",
    "token as user": "http://{secret}@{host}/{path}",
    "token": "http://{host}/{path}?token={secret}",
    "code": "http://{host}/{path}?code={secret}&secret_id={secret}",
    "s3": "http://{host}/{path}?X-Amz-Credential={secret}/1/s3&X-Amz-Date={secret}&X-Amz-Signature={secret}%2B",
    "sas": "http://{host}/{path}?sv=2024&sp=r&se={secret}&sr=b&sig={secret}%3D",
    "chain": "zip://{path}::http://me:{secret}@{host}/all.zip?api_key={secret}",
}


class Guarded(servers.Web):
    """Serves only those who know `secret`, and tells the others what they sent."""

    secret = SECRET

    def answer(self, request):
        login = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        if self.secret not in login + request.path:
            return self.error(403, login + request.path)
        return super().answer(request)

    def url(self, form, path):
        return FORMS[form].format(secret=self.secret, host=self.address.removeprefix("http://"), path=path)


@pytest.fixture
def web():
    with Guarded() as server:
        files = {"a.jsonl": jsonl(sample(20)) + b"{bad\n", "b.parquet": encoded(sample(20, 20), "parquet")}
        server.files |= {**files, "all.zip": places.archived("zip", files)}
        yield server


def everything_in(error):
    """Its traceback, and every exception that it leads to, even those that a traceback leaves out."""
    if error is None:
        return ""
    own = "".join(traceback.format_exception(error)) + repr(error) + repr(vars(error))
    return own + everything_in(error.__cause__) + everything_in(error.__context__)


def failure(action, match, kind=plait.PlaitError):
    with pytest.raises(kind, match=match) as caught:
        action()
    return everything_in(caught.value)


def assert_clean(shown, *folders):
    written = [(path, path.read_bytes()) for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    for where, data in [*((text, text.encode()) for text in map(str, shown)), *written]:
        assert b"hunter" not in data and base64.b64encode(f"me:{SECRET}".encode()) not in data, where


@pytest.mark.parametrize("form", FORMS)
def test_nothing_that_is_printed_or_written_has_the_secret(form, web, cli, plait_cache, tmp_path_factory):  # noqa: F811
    urls = [web.url(form, "a.jsonl"), web.url(form, "b.parquet")]
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        data = plait.read(urls, on_error="skip")
        data.save_catalog("catalog")
        cached = data.exclude(rows={urls[1]: [0]}).cache("cache")
        indexed = data.tokenize("bytes").index("index")
    shown = [repr(data), indexed.explain(), *(each.message for each in warned)]
    assert "a.jsonl" in str(warned[0].message)
    for dataset in data, cached, indexed.shuffle().pack(32):
        with plait.Loader(dataset, 8) as loader:
            next(iter(loader))
            assert "127.0.0.1" in loader.trace()[0]["file"]
            shown += [loader.trace(), loader.stats(), loader.state_dict(), repr(loader)]
    shown.append(failure(lambda: plait.read(urls), "line 21"))
    shown.append(failure(lambda: plait.read(web.url(form, "none.jsonl")), "Nothing matches"))
    shown.append(failure(lambda: plait.read(urls[1], catalog=urls), "must be a path"))
    shown.append(failure(lambda: list(data.map(lambda row: 1 / 0)), "line 1"))

    recipe = tmp_path_factory.mktemp("recipe") / "r.yaml"
    source = {"path": urls, "on_error": "skip", "exclude": {"rows": {urls[1]: [1]}}}
    steps = [{"tokenize": "bytes"}, "shuffle", "repeat", {"pack": 32}]
    recipe.write_text(yaml.safe_dump({"global_batch_size": 4, "max_steps": 2, "source": source, "steps": steps}))
    lines = [f"trace {recipe} --step 0 --json"]
    if form == "s3":  # the commands know a source by its name, whatever the form of its secret
        commands = "verify --steps 2", "trace --step 0", "plan", "report", "peek", "index", "prepare --out out"
        lines = [f"inspect {' '.join(urls)}", *(f"{command} {recipe}" for command in commands)]
        lines += [f"{line} --json" for line in lines if not line.startswith(("report", "verify"))]
    for result in map(cli, lines):
        assert result.code == 0, result.err
        shown.append(result)

    web.secret = RENEWED
    shown.append(failure(lambda: plait.read(urls), "is denied.*the URL, which may have expired"))
    shown.append(cli(f"inspect {urls[0]}"))
    web.fault = lambda request: (500, "Oops")
    shown.append(failure(lambda: plait.read(urls), "failed 10 times"))
    assert_clean(shown, ".", plait_cache)


@pytest.mark.parametrize("form", ["password", "token", "sas", "chain"])
def test_all_that_was_stored_serves_with_a_renewed_secret(form, web, tmp_path):
    def opened(**options):
        return plait.read([web.url(form, "a.jsonl"), web.url(form, "b.parquet")], on_error="skip", **options)

    with pytest.warns(UserWarning, match="Skipping"):
        first, old_url = opened(), web.url(form, "b.parquet")
        first.save_catalog(tmp_path / "catalog")
        first.cache(tmp_path / "cache")
        first.filter(bool).index(tmp_path / "index")
        with plait.Loader(first, 25, format="python") as loader:
            next(iter(loader))
            state, name = loader.state_dict(), loader.trace()[-1]["file"]
        web.secret = RENEWED
        data = opened(catalog=tmp_path / "catalog")
    with plait.Loader(data, 25, format="python") as loader:
        loader.load_state_dict(state)
        assert next(iter(loader))["id"] == list(range(25, 40))
    assert list(data.filter(bool).index(tmp_path / "index")) == sample(40)
    for file in old_url, web.url(form, "b.parquet"), name:
        assert list(data.exclude(files=[file])) == list(data.cache(tmp_path / "cache").exclude(files=[file]))
        assert list(data.exclude(files=[file])) == sample(20)


def test_a_renewed_signature_needs_no_new_scan(web):
    web.files["c.jsonl"] = jsonl(sample(500))
    plait.read(web.url("s3", "c.jsonl"))
    web.secret, web.sent = RENEWED, 0
    assert len(plait.read(web.url("s3", "c.jsonl"))) == 500 and web.sent == 0


def test_the_address_that_an_earlier_release_left_in_a_cache_is_not_shown(web, tmp_path):
    url = web.url("s3", "b.parquet")
    plait.read(url).cache(tmp_path)
    (file,) = (tmp_path / side_files.PLACES).iterdir()
    data = msgspec.msgpack.encode({**msgspec.msgpack.decode(file.read_bytes()[:-8]), "files": [url.encode()]})
    file.write_bytes(data + xxhash.xxh3_64_digest(data))
    with plait.Loader(plait.read(tmp_path).exclude(rows={url: [0]}), 1) as loader:
        assert next(iter(loader))["id"] == [21]
        assert loader.trace()[0]["file"] == f"{web.address}/b.parquet"


@pytest.mark.parametrize(("parameter", "names"), [("part", ["?part=0", "?part=1"]), ("token", ["#1", "#2"])])
def test_urls_that_differ_in_their_query_stay_two_files(parameter, names):
    class ByQuery(servers.Server):
        def answer(self, request):  # both have one size and one time
            if not request.query.get(parameter, "").isdecimal():
                return 404, {}, b""
            data = jsonl([{"id": int(request.query[parameter])}])
            return servers.ranged(data, request.headers["Range"], {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"})

    with ByQuery() as server:
        urls = [f"{server.address}/a.jsonl?{parameter}={number}" for number in range(2)]
        assert [list(plait.read(url)) for url in urls] == [[{"id": 0}], [{"id": 1}]]
        for paths in urls, set(urls), f"{server.address}/a.jsonl?{parameter}={{0..1}}":
            with plait.Loader(data := plait.read(paths), 2, format="python") as loader:
                assert next(iter(loader))["id"] == [0, 1]
                files = [piece["file"] for piece in loader.trace()]
            assert files == [f"{server.address}/a.jsonl{name}" for name in names]
            assert list(data.exclude(files=files[:1])) == [{"id": 1}]


def test_files_that_are_found_from_a_url_get_its_secret(web, tmp_path):
    web.files |= {f"d/{number}.jsonl": jsonl(sample(2, 2 * number)) for number in range(2)}
    for form, path in ("password", "d"), ("password", "d/*.jsonl"), ("token", "d/"), ("sas", "d/{0..1}.jsonl"):
        assert list(plait.read(web.url(form, path))) == sample(4)
    web.files |= {"m/metadata.jsonl": jsonl([{"file_name": "_a.png"}]), "m/_a.png": b"one", "m/b.png": b"two"}
    assert [row["image"]["bytes"] for row in plait.read(web.url("password", "m"))] == [b"one"]
    cache = plait.from_rows(sample(3)).cache(tmp_path)
    web.files |= {f"c/{path.name}": path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    remote = plait.read(web.url("password", "c/"))
    assert state_of(remote) == state_of(cache)
    assert_clean([remote.explain(), batches(remote)])


@on("ftp")
def test_an_ftp_password_is_not_shown(place, plait_cache):
    place.ftp.handler.authorizer.add_user("you", SECRET, str(place.folder))
    place.put("d/a.jsonl", jsonl(sample(5)))
    url = place.url("d").replace("://", "://you:{}@").format
    data = plait.read(url(SECRET))
    assert list(data) == sample(5)
    wrong = [failure(lambda each=each: plait.read(url(each)), "ftp://") for each in (RENEWED, f"{SECRET}/{RENEWED}")]
    assert_clean([data.explain(), *wrong], plait_cache)


@on("s3", "http", "hf", "az")
def test_a_library_s_error_does_not_quote_a_credential(place, monkeypatch):
    place.put("a.jsonl", jsonl(sample(5)))
    monkeypatch.setenv("AWS_SESSION_TOKEN", RENEWED)
    options = {
        "s3": {"key": "me", "secret": SECRET},
        "http": {"headers": {"X-Access": f"Bearer {SECRET}"}},
        "hf": {"token": f"{SECRET}\nhunter4"},  # no header can hold this
        "az": {"sas_token": f"sv=1&sig={SECRET}"},
    }
    place.options = {**place.options, **options[place.kind]}
    place.server.fault = lambda request: (403, f"{SECRET} {RENEWED}")
    assert_clean([failure(lambda: place.read("a.jsonl"), "denied|failed|cannot|Cannot")])


@pytest.mark.parametrize(
    "text",
    [
        "steps:\n- cache: out\n  storage_options: {secret: SECRET}",
        "steps: {cache: {storage_options: {secret: SECRET}}}",
        "seed: {storage_options: {secret: SECRET}}",
        "mix: [{storage_options: {client_kwargs: {password: SECRET}}}]",
        "steps: [{cache: {folder: out, storage_options: [SECRET]}}]",
        "steps: [{cache: {folder: out, storage_options: {secret: *SECRET}}}]",
        "steps: [{cache: {folder: out, storage_options: {secret: !SECRET }}}]",
        "steps: [{a: 'https://me:SECRET-and-so-on-and-on-and-on-and-on-and-on-and-on-and-on-and-on@127.0.0.1', b: 1}]",
    ],
)
def test_a_mistake_in_a_recipe_does_not_quote_its_secrets(text, cli):  # noqa: F811
    sources = "sources: {a: {from_rows: [{n: 1}]}}\nglobal_batch_size: 1\n"
    Path("r.yaml").write_text(sources + text.replace("SECRET", SECRET))
    result = cli("peek r.yaml")
    assert "r.yaml, line" in result.err
    assert_clean([result])


def test_a_url_in_the_wrong_place_is_not_quoted_whole(cli):  # noqa: F811
    url = f"http://me:{SECRET}::a@127.0.0.1/r.yaml?token={SECRET}"
    results = [cli(f"verify {url}"), cli(f"verify r.yaml {url}"), cli(f"state {url}")]
    assert all("127.0.0.1/r.yaml" in result.err for result in results)
    assert_clean(results)


def test_prepare_writes_no_secret_of_a_recipe(cli):  # noqa: F811
    plait.register("table")(lambda url, storage_options: sample(4))
    options = {"secret": SECRET, "anon": False}
    source = {"table": {"url": f"db://me:{SECRET}@127.0.0.1/t", "storage_options": options}}
    then = [{"cache": {"folder": "memory://later", "storage_options": options}}]
    for secret in SECRET, RENEWED:  # the second run takes the first one's cache
        recipe = json.dumps({"global_batch_size": 2, "sources": {"a": source}, "then": then})
        Path("r.yaml").write_text(recipe.replace(SECRET, secret))
        assert cli("prepare r.yaml --out out").code == 0
    assert "anon" in Path("out/recipe.yaml").read_text()
    assert_clean([], "out")
