"""Finding the other processes of a run that `TF_CONFIG`, `mpirun` or `srun` started."""

import contextlib
import ipaddress
import json
import os
import re
import socket
import struct
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpt_mesh import files
from gpt_mesh.errors import InputError, RunError

MEETING_SECONDS = 600
SILENCE_SECONDS = 60  # A host that is silent for this long counts as dead.

# The variables in which a launcher states the rank, the process count, and what tells one launch from the next.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")),
    # Before SLURM's: inside a job, MPICH's mpirun gives all of a node's ranks one SLURM_PROCID.
    ("PMI_RANK", "PMI_SIZE", ("PMI_JOBID", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")),
)
_GET_INTERFACE_ADDRESS = 0x8915  # Linux's SIOCGIFADDR
_settled: list[tuple[int, int]] = []


@dataclass(frozen=True)
class Cluster:
    addresses: tuple[str, ...]
    rank: int
    gpus: tuple[tuple[str, ...], ...] | None = (
        None  # The UUIDs that each process sees; TF_CONFIG does not say.
    )

    @property
    def neighbours(self) -> list[int]:
        """The ranks on this machine, which share its devices and its memory."""
        hosts = [address.rpartition(":")[0] for address in self.addresses]
        return [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]

    @property
    def own_ip(self) -> str:
        """The address at which the others reach this process."""
        try:
            ips = [socket.gethostbyname(address.rpartition(":")[0]) for address in self.addresses]
            remote = [ip for ip in ips if not ipaddress.ip_address(ip).is_loopback]
            if not remote or ips[self.rank] in remote:
                return ips[self.rank]
            # Debian resolves a machine's own name to loopback. Connecting a datagram socket sends nothing.
            with socket.socket(type=socket.SOCK_DGRAM) as probe:
                probe.connect((remote[0], 9))
                return probe.getsockname()[0]
        except OSError as error:
            hosts = ", ".join(self.addresses[:4])
            raise InputError(
                f"Not all of the hosts {hosts} can be found ({error}). Check their names."
            ) from None

    @property
    def interface(self) -> str | None:
        """The name of the network interface that has `own_ip`, where the system says."""
        if sys.platform != "linux":
            return None
        import fcntl

        if ipaddress.ip_address(mine := self.own_ip).is_loopback:
            return "lo"
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
                answer = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == mine:
                    return name
        return None


def settle(rank: int, count: int) -> None:
    """Records this process's place as its devices give it. On a TPU pod, nothing else does."""
    _settled[:] = [(rank, count)]


def process_place(environment: Mapping[str, str] = os.environ) -> tuple[int, int]:
    """This process's rank and the number of processes, without contacting any of them."""
    if _settled and _settled[0][1] > 1:
        return _settled[0]
    if environment.get("TF_CONFIG"):
        cluster = _from_tf_config(environment["TF_CONFIG"])
        return cluster.rank, len(cluster.addresses)
    for rank, count, _ in _LAUNCHERS:
        if rank in environment and count in environment:
            return int(environment[rank]), int(environment[count])
    return 0, 1


def find_cluster(
    folder: str, environment: Mapping[str, str] = os.environ, gpus: Sequence[str] = ()
) -> Cluster | None:
    """This run's processes; None if it has one. Launchers list no addresses, so each leaves its own in `folder`."""
    rank, count = process_place(environment)
    if count == 1:
        return None
    if environment.get("TF_CONFIG"):
        return _from_tf_config(environment["TF_CONFIG"])
    meeting = _meeting_place(folder, environment)
    files.make_dirs(meeting)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    files.write_bytes(
        files.join(meeting, str(rank)), " ".join([f"{socket.gethostname()}:{port}", *gpus]).encode()
    )
    paths = [files.join(meeting, str(other)) for other in range(count)]
    deadline = time.monotonic() + MEETING_SECONDS
    while missing := [other for other, path in enumerate(paths) if not files.exists(path)]:
        if time.monotonic() > deadline:
            raise RunError(
                f"Processes {missing} did not show up in {folder}. Every host must see the same model_path."
            )
        time.sleep(0.1)
    entries = [files.read_bytes(path).decode().split() for path in paths]
    addresses = [entry[0].rpartition(":") for entry in entries]
    one_machine = len({host for host, _, _ in addresses}) == 1
    return Cluster(
        tuple(f"{'127.0.0.1' if one_machine else host}:{port}" for host, _, port in addresses),
        rank,
        tuple(tuple(entry[1:]) for entry in entries),
    )


def own_gpus(cluster: Cluster, visible: int, environment: Mapping[str, str] = os.environ) -> range:
    """Which of its visible GPUs this process takes. Those that see the same ones share them out."""
    if cluster.gpus and all(cluster.gpus):
        mine = set(cluster.gpus[cluster.rank])
        sharers = [rank for rank, theirs in enumerate(cluster.gpus) if mine & set(theirs)]
        if any(cluster.gpus[rank] != cluster.gpus[cluster.rank] for rank in sharers):
            raise InputError(
                f"Processes {sharers} see some of the same GPUs, but not the same list. Give each its own, or "
                "all the same CUDA_VISIBLE_DEVICES."
            )
    else:
        sharers = [cluster.rank] if "CUDA_VISIBLE_DEVICES" in environment else cluster.neighbours
    share = visible // len(sharers)
    if not share:
        raise InputError(
            f"{len(sharers)} processes on this machine share {visible} GPU{'s' * (visible > 1)}, and NCCL needs "
            "one for each. Start fewer there, or set device=cpu."
        )
    first = sharers.index(cluster.rank) * share
    return range(first, first + share)


def binding_note(neighbours: int) -> str | None:
    """A note for the user if the launcher has left most of the cores idle."""
    if not hasattr(os, "sched_getaffinity"):
        return None
    mine, launchers = (len(os.sched_getaffinity(pid)) for pid in (0, os.getppid()))
    if 2 * mine * neighbours > launchers:
        return None
    return (
        f"Each process is bound to {mine} of {launchers} cores. To use them all, add --bind-to none to mpirun, "
        "or --cpus-per-task to srun."
    )


def leave_meeting(folder: str, environment: Mapping[str, str] = os.environ) -> None:
    """Removes the addresses, once the processes are connected."""
    with contextlib.suppress(OSError):
        files.remove(_meeting_place(folder, environment))


def _meeting_place(folder: str, environment: Mapping[str, str]) -> str:
    names = next(
        (names for rank, count, names in _LAUNCHERS if rank in environment and count in environment), ()
    )
    launch = "-".join(environment.get(name, "") for name in names)
    return files.join(folder, ".launch-" + re.sub(r"\W", "_", launch))


def _from_tf_config(text: str) -> Cluster:
    try:
        config = json.loads(text)
        jobs = {job: list(config["cluster"].get(job, [])) for job in ("chief", "worker")}
        job, index = config["task"]["type"], int(config["task"]["index"])
        addresses = tuple(jobs["chief"] + jobs["worker"])
        well_formed = all(re.fullmatch(r".+:\d+", address) for address in addresses)
        if well_formed and set(config["cluster"]) <= set(jobs) and 0 <= index < len(jobs[job]):
            return Cluster(addresses, index + (len(jobs["chief"]) if job == "worker" else 0))
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    example = {"cluster": {"worker": ["host0:2222", "host1:2222"]}, "task": {"type": "worker", "index": 0}}
    raise InputError(
        f"TF_CONFIG must list only chief and worker tasks and name one of them, like {json.dumps(example)}"
    )
