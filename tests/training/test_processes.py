"""The command line on several devices, in several processes, and being killed."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from functional_nn import training
from functional_nn.cli import main
from functional_nn.cli._cluster import Cluster, _addresses
from functional_nn.cli._process import plan_for_quota
from tests.support import generated

ROOT = Path(__file__).parents[2]
EPOCHS = 12
OPEN_MPI_5 = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_VERSION": "5.0.7", "PRTE_LAUNCHED": "1"}
SLURM = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}


def start(*arguments, devices=1, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    environment |= {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", **variables}
    environment |= {"no_proxy": "127.0.0.1", "no_grpc_proxy": "127.0.0.1"}
    command = [sys.executable, "train.py", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=environment, **pipes)


@pytest.fixture
def start_pair():
    started = []

    def start_pair(*arguments, slurm=False):
        with socket.create_server(("127.0.0.1", 0)) as server:
            address = f"127.0.0.1:{server.getsockname()[1]}"
        for number in "01":
            numbers = {"SLURM_PROCID": number, "SLURM_LOCALID": number}
            variables = SLURM | numbers if slurm else OPEN_MPI_5 | {"OMPI_COMM_WORLD_RANK": number}
            numbers = [] if slurm or number == "0" else ["--num-processes", 2, "--process-id", 1]
            numbers = numbers or ["--distributed"]
            started.append(start(*arguments, "--coordinator", address, *numbers, **variables))
        return started[-2:]

    yield start_pair
    for process in started:
        process.kill()
        process.communicate()


def finish(process, status=0, timeout=240):
    output = process.communicate(timeout=timeout)[0]
    assert process.returncode == status, output
    return output


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Batch norm and dropout, on batches of 10, which two devices divide and four do not."""
    table = generated.write_table(tmp_path_factory.mktemp("data") / "table.csv", rows=200)
    settings = [*generated.normalised_settings(table), f"train.epochs={EPOCHS}"]
    return [*settings, "optimizer.name=sgd", "train.keep_best=false"]


@pytest.fixture(scope="module")
def alone(settings, tmp_path_factory):
    return training.train("table_mlp", settings, out=tmp_path_factory.mktemp("run"), quiet=True)


def assert_matches(folder, alone, devices):
    result = json.loads((folder / "result.json").read_text())
    assert result["devices"] == devices and result["steps"] == alone.result["steps"]
    assert result["test"] == pytest.approx(alone.result["test"], rel=1e-4)
    assert len((folder / "metrics.jsonl").read_text().splitlines()) == EPOCHS
    got, want = (load_file(each / "model.safetensors") for each in (folder, alone.folder))
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=1e-3, atol=1e-5, err_msg=name)


def wait_for_checkpoint(folder, process):
    while not (folder / "checkpoint.safetensors").exists():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.002)


def listening_addresses(process):
    """On Linux, the addresses that a process listens on, as /proc writes them."""
    own = {os.path.realpath(path) for path in Path(f"/proc/{process.pid}/fd").iterdir()}
    rows = [
        line.split()
        for table in Path(f"/proc/{process.pid}/net").glob("tcp*")
        for line in table.read_text().splitlines()[1:]
    ]
    mine = (row for row in rows if f"/proc/{process.pid}/fd/socket:[{row[9]}]" in own)
    return [row[1].partition(":")[0] for row in mine if row[3] == "0A"]


@pytest.mark.slow
def test_four_devices_continue_a_killed_run_to_the_single_device_loss(settings, alone, tmp_path):
    first = start(
        "table_mlp", *settings, "train.checkpoint_seconds=0", "threads=1", "--out", tmp_path
    )
    wait_for_checkpoint(tmp_path, first)
    if hasattr(os, "sched_getaffinity"):
        threads = os.listdir(f"/proc/{first.pid}/task")
        assert len(set().union(*(os.sched_getaffinity(int(t)) for t in threads))) == 1
    first.kill()
    finish(first, -9)
    assert not (tmp_path / "result.json").exists()
    resumed = start(tmp_path, "train.checkpoint_seconds=60", "threads=0", "--resume", devices=4)
    assert "Resuming after step" in finish(resumed)
    assert_matches(tmp_path, alone, 4)


@pytest.mark.slow
def test_two_processes_end_together_and_resume_to_the_same_loss(
    settings, alone, tmp_path, start_pair
):
    arguments = ("table_mlp", *settings, "--out", tmp_path)
    writer, other = start_pair(*arguments, "train.checkpoint_seconds=0")
    wait_for_checkpoint(tmp_path, writer)
    if sys.platform == "linux":
        addresses = listening_addresses(writer)
        assert len(addresses) > 1 and all(each.endswith("0100007F") for each in addresses)
    other.kill()
    assert "Another process of this run has stopped" in finish(writer, 1, timeout=60)
    writer, other = start_pair(*arguments, "--resume", slurm=True)
    assert "Resuming after step" in finish(writer)
    assert "epoch" not in finish(other)
    assert_matches(tmp_path, alone, 2)


def test_devices_that_sum_their_shares_take_the_step_of_the_whole_batch():
    variables = {"JAX_NUM_CPU_DEVICES": "3", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    command = [sys.executable, "-m", "tests.training.split_batches_script"]
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True)


def test_no_address_to_listen_on_is_ever_guessed(monkeypatch, capsys):
    monkeypatch.setattr("jax.distributed.initialize", None)
    assert main(["train", "--distributed"]) == 1
    assert "need --coordinator HOST:PORT" in capsys.readouterr().err


def test_a_name_that_only_this_machine_can_reach_is_refused_or_replaced(monkeypatch):
    found = [(socket.AF_INET, socket.SOCK_DGRAM, 0, "", ("127.0.1.1", 1))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    cluster = Cluster("node0:7000", 2, 0, None)
    with pytest.raises(ValueError, match=r"node0 means 127\.0\.1\.1, which other machines"):
        _addresses(cluster)
    assert _addresses(cluster._replace(listen="127.0.0.9")) == ("127.0.0.9:7000", "127.0.0.9")
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "2")
    assert _addresses(cluster)[0] == "node0:7000"


@pytest.mark.skipif(sys.platform != "linux", reason="Quotas are Linux's.")
def test_thread_pools_are_sized_for_a_quota(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr("fnn_kernels.cores._quotas", lambda: [3])
    plan_for_quota()
    assert os.environ == {"PJRT_NPROC": "3", "OMP_NUM_THREADS": "3"}


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "functional_nn.cli", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "predict" in done.stdout and "argparse" in done.stderr
    assert "jax" not in done.stderr and "numpy" not in done.stderr
