import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hosts import finish, private_network
from support import DROPOUT, TWO_BY_TWO, assert_same_run, metrics_of, text_config, text_config_file

from gpt_mesh import Estimator, InputError
from gpt_mesh.mesh import cluster

TWO_EACH = {**TWO_BY_TWO, "device_count": 2, "shard_state": "all"}


@pytest.fixture
def network():
    with private_network() as network:
        yield network


@pytest.mark.parametrize("device", ["cpu", "xla-cpu"])
def test_two_hosts_of_tf_config_match_one_device_and_another_mesh_goes_on(network, device):
    config = text_config_file("hosts", **DROPOUT, **TWO_EACH, train_steps=3, device=device)
    with network.ports_seen() as ports:
        (first, progress), second = finish(network.start_two("train", config))
    assert ports and all(port.startswith("127.0.0.1:") or "%lo:" in port for port in ports), ports
    expected = Estimator(text_config("alone", **DROPOUT, train_steps=3)).train()
    assert (
        f"4 x {device.upper()}" in progress
        and "2 processes" in progress
        and "every interface" not in progress
    )
    assert float(first.split()[-1]) == pytest.approx(metrics_of(expected)[-1]["eval_loss"], abs=2e-4)
    assert second == ("", "")
    resumed = Estimator.load("hosts", device_count=2, mesh_shape="x:2", layout="embd:x").train(max_steps=5)
    assert_same_run(resumed, expected.train(max_steps=5))


def test_a_stage_on_each_of_two_hosts_matches_one_device(network):
    numbers, stages = (
        {**DROPOUT, "n_layer": 2},
        {"mesh_shape": "x:2", "layout": "layers:x", "device": "xla-cpu"},
    )
    hosts = network.start_two("train", text_config_file("hosts", **numbers, **stages))
    expected = Estimator(text_config("alone", **numbers)).train()
    (first, progress), _ = finish(hosts)
    assert "layers:x" in progress and "2 processes" in progress
    assert float(first.split()[-1]) == pytest.approx(metrics_of(expected)[-1]["eval_loss"], abs=2e-4)
    assert_same_run(Estimator.load("hosts", mesh_shape="auto", layout="auto"), expected)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_mpirun_continues_a_checkpoint_of_one_device(network):
    Estimator(text_config("hosts", **DROPOUT, train_steps=2)).train()
    config = text_config_file("hosts", **DROPOUT, **TWO_EACH, train_steps=4)
    launch = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2]
    mpirun = network.start([*launch, sys.executable, "-m", "gpt_mesh", "train", config])
    expected = Estimator(text_config("alone", **DROPOUT, train_steps=4)).train()
    assert "2 processes" in finish([mpirun])[0][1]
    assert_same_run(Estimator.load("hosts"), expected)
    assert not list(Path("hosts").glob(".launch*"))


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
@pytest.mark.parametrize("device", ["cpu", "xla-cpu"])
def test_twelve_processes_with_sharded_state_follow_one_device(network, device):
    """From eleven on, TensorFlow's order of tasks is not that of their numbers."""
    numbers = {**DROPOUT, "n_embd": 48, "train_batch_size": 12, "train_steps": 10}
    config = text_config_file(
        "hosts", **numbers, mesh_shape="x:12", layout="batch:x", shard_state="all", device=device
    )
    launch = [
        "mpirun",
        "--allow-run-as-root",
        "--oversubscribe",
        "--bind-to",
        "none",
        "-n",
        12,
        sys.executable,
    ]
    finish([network.start([*launch, "-m", "gpt_mesh", "train", config])], seconds=1200)
    expected = Estimator(text_config("alone", **numbers)).train()
    print(assert_same_run(Estimator.load("hosts"), expected))
    sample = ["sample", "hosts", f"device={device}", "--prompt", "To be", "--max-new-tokens", 8, "--json"]
    ((out, _),) = finish([network.start([*launch, "-m", "gpt_mesh", *sample])], seconds=1200)
    assert json.loads(out)["ids"] == expected.predict("To be", max_new_tokens=8)[0]["ids"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs seccomp")
def test_a_server_is_tied_to_its_interface_before_it_listens(network):
    program = """
import socket
from gpt_mesh.mesh.listening import confined

def start():
    return socket.create_server(("0.0.0.0", 0)).getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16)

print(confined(start, "lo"), start())
"""
    assert finish([network.start([sys.executable, "-c", program])]) == [("b'lo\\x00' b''\n", "")]


def test_mpichs_rank_comes_before_that_of_the_slurm_job_around_it():
    job = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}
    assert cluster.process_place(job | {"PMI_RANK": "5", "PMI_SIZE": "8"}) == (5, 8)


def seeing(*lists):
    """What each of several tasks of srun takes, when each sees one of these lists of GPUs."""

    def task(rank):
        variables = {
            "SLURM_PROCID": str(rank),
            "SLURM_STEP_NUM_TASKS": str(len(lists)),
            "CUDA_VISIBLE_DEVICES": "0",
        }
        found = cluster.find_cluster("run", variables, list(lists[rank]))
        return "".join(lists[rank][i] for i in cluster.own_gpus(found, len(lists[rank]), variables))

    with ThreadPoolExecutor(len(lists)) as pool:
        return list(pool.map(task, range(len(lists))))


@pytest.mark.parametrize(
    ("visible", "taken"),
    [
        (["abcd", "abcd"], ["ab", "cd"]),
        (["ab", "cd"], ["ab", "cd"]),
        (["ab", "ab", "cd", "cd"], list("abcd")),
    ],
)
def test_gpus_are_shared_out_once(visible, taken):
    assert seeing(*visible) == taken


@pytest.mark.parametrize(
    ("visible", "message"), [(["a", "a"], "share 1 GPU, and NCCL"), (["ab", "bc"], "same list")]
)
def test_processes_that_would_meet_on_one_gpu_are_told_so(visible, message):
    with pytest.raises(InputError, match=message):
        seeing(*visible)


def test_under_tf_config_gpus_are_shared_unless_they_were_chosen():
    second = cluster.Cluster(("a:1", "a:2", "b:1"), 1)
    assert cluster.own_gpus(second, 4, {}) == range(2, 4)
    assert cluster.own_gpus(second, 2, {"CUDA_VISIBLE_DEVICES": "2,3"}) == range(2)


@pytest.mark.parametrize(("cores", "is_noted"), [(1, True), (8, False), (16, False)])
def test_processes_bound_to_few_cores_get_a_note(monkeypatch, cores, is_noted):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16 if pid else cores), raising=False)
    assert ("--bind-to none" in (cluster.binding_note(2) or "")) is is_noted


def test_tasks_of_srun_find_each_other_through_the_runs_folder(tmp_path):
    tasks = [
        {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": "3", "SLURM_JOB_ID": "7"} for rank in range(3)
    ]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda task: cluster.find_cluster(str(tmp_path), task), tasks))
    assert [each.rank for each in found] == [0, 1, 2]
    assert len({each.addresses for each in found}) == 1 and found[0].neighbours == [0, 1, 2]


def test_a_batch_script_without_srun_is_one_process():
    assert cluster.find_cluster("unused", {"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}) is None


def test_a_chief_comes_first_and_a_broken_tf_config_is_explained():
    config = {"cluster": {"worker": ["b:1"], "chief": ["a:1"]}, "task": {"type": "worker", "index": 0}}
    assert cluster.find_cluster("", {"TF_CONFIG": json.dumps(config)}) == cluster.Cluster(("a:1", "b:1"), 1)
    for text in "{", json.dumps(config | {"task": {"type": "worker", "index": 1}}):
        with pytest.raises(InputError, match="TF_CONFIG must"):
            cluster.find_cluster("", {"TF_CONFIG": text})
