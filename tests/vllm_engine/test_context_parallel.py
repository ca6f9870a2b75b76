"""Two processes, each with half of every request's keys, against transformers."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path


def test_two_ranks_give_the_result_of_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    ranks = [
        subprocess.Popen(
            [sys.executable, Path(__file__).with_name("two_ranks.py"), tmp_path / str(rank)],
            env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank), "OMP_NUM_THREADS": "1"},
            stdout=log.open("w"),
            stderr=subprocess.STDOUT,
        )
        for rank, log in enumerate(logs)
    ]
    try:
        for rank, log in zip(ranks, logs, strict=True):
            assert rank.wait(timeout=500) == 0, log.read_text()[-4000:]
            errors = json.loads((log.with_suffix("") / "errors.json").read_text())
            assert len(errors) == 3 and max(errors.values()) < 1e-4, errors
    finally:
        for rank in ranks:
            rank.kill()
