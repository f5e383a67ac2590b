import pytest
from support import caches, cluster


@pytest.fixture(scope="module")
def s3_server():
    yield from caches.serve_s3()


@pytest.fixture
def bucket(s3_server):
    return caches.Bucket(s3_server)


@pytest.fixture(scope="module")
def ray_cluster():
    with cluster.running() as env:
        yield env


@pytest.fixture(params=["local", "ray"])
def run(request):
    """Runs a command on each engine in turn."""
    env = request.getfixturevalue("ray_cluster") if request.param == "ray" else {}

    def run(*arguments, status=0, **more):
        return caches.command(*arguments, "--engine", request.param, "--workers", 2, env=env | more, status=status)

    return run
