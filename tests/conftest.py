import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# No test may look for credentials or send statistics.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    GCSFS_NO_TELEMETRY="1",  # or it asks the metadata server where it runs
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # it speaks gRPC, which the stand-in does not
    NO_GCE_CHECK="true",
)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and each core has a worker
if not os.access(os.path.expanduser("~"), os.W_OK):  # as in many containers. The Hub's downloads need a cache
    os.environ.setdefault("XDG_CACHE_HOME", str(Path(__file__).parents[1] / ".pytest_cache" / "downloads"))

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_itemcollected(item):
    if item.path.name == "test_reference.py":  # the plain statement of the order goes one row at a time
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Or each collection goes through all the frameworks' objects, and trainers ask for many."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def plait_cache(tmp_path_factory, monkeypatch):
    """Each test has a cache of its own, and no rank from its surroundings."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("PLAIT_CACHE", str(folder))
    for name in list(os.environ):
        if name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE") or name.startswith(("SLURM_", "OMPI_", "PMI_", "MPI_")):
            monkeypatch.delenv(name)
    return folder
