"""A real Ray cluster that stays on loopback. Run as a script, it lives until its input closes."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

ON_LOOPBACK = {
    # Despite its name, it holds on Linux too. Without it, Ray finds its address by opening a socket to a public
    # DNS server, even when it is given 127.0.0.1.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@contextmanager
def running():
    """Gives the environment in which a process joins the cluster."""
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # short: it holds sockets
        # Where this file is missing, Ray's usage module asks the clouds' metadata servers, even when it is off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        shared = ON_LOOPBACK | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        own = {"HOME": folder, "PLAIT_CACHE": f"{folder}/cache"}
        command, pipes = [sys.executable, __file__, folder], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=os.environ | shared | own, text=True, **pipes) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield shared | {"RAY_ADDRESS": address}


if __name__ == "__main__":
    assert ON_LOOPBACK.items() <= os.environ.items()
    import ray
    from ray._private.node import Node

    Node.start_api_server = lambda *_, **__: None  # it hosts the usage module, with or without a dashboard
    cluster = ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},  # finding one would ask Google's metadata server
        include_dashboard=False,
        object_store_memory=100 * 2**20,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=sys.argv[1],
        _system_config={"enable_metrics_collection": False, "memory_monitor_refresh_ms": 0},
    )
    print(cluster.address_info["gcs_address"], flush=True)
    sys.stdin.read()
    ray.shutdown()
