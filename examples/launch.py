"""Starting an example under torchrun. The ranks meet through files and talk over loopback only."""

import os
import socket
import subprocess
import sys


def launch(ranks, folder, job, killed=False):
    """Runs the command line `job`, with a --rendezvous added. `killed` says that it should die of SIGKILL."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/agent-{ranks}"]
    command = [*launcher, *job, f"--rendezvous=file://{folder}/ranks-{ranks}"]
    settings = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    ended = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    as_planned = "SIGKILL" in ended.stderr if killed else ended.returncode == 0
    if not as_planned:
        sys.exit(f"The job on {ranks} rank(s) did not end as planned:\n{ended.stderr}")
