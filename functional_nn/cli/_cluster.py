"""Joining the other processes of a run, and leaving when one of them is lost."""

import os
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from ipaddress import ip_address
from typing import NamedTuple

from functional_nn.cli._errors import EXPECTED_ERRORS, describe_error

_HEARTBEAT_SECONDS = 30
# The others wait at the end while one process writes the report, which may mean decoding a corpus.
_SHUTDOWN_SECONDS = 24 * 3600


class Cluster(NamedTuple):
    """The options of ``fnn train`` that place a process among others."""

    coordinator: str | None
    processes: int | None
    process: int | None
    listen: str | None

    def numbered(self) -> "Cluster":
        """With the numbers that Open MPI gave it. Not every JAX recognises its version 5."""
        size, rank = (os.environ.get(f"OMPI_COMM_WORLD_{name}") for name in ("SIZE", "RANK"))
        if size is None or rank is None:
            return self
        process = int(rank) if self.process is None else self.process
        return self._replace(processes=self.processes or int(size), process=process)


@contextmanager
def joined(cluster: Cluster) -> Iterator[None]:
    """Runs the body as one process of several. JAX's cluster detection fills in missing numbers."""
    coordinator, listen = _addresses(cluster)
    import jax
    from jaxlib import _jax

    # No public setting reaches gloo's address.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname=listen)
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    # JAX would otherwise question a launcher even so, and fail on one that it only half knows.
    is_numbered = None not in (cluster.processes, cluster.process)
    local = os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK") or os.environ.get("SLURM_LOCALID")
    try:
        jax.distributed.initialize(
            coordinator,
            cluster.processes,
            cluster.process,
            [int(local)] if local and "JAX_LOCAL_DEVICE_IDS" not in os.environ else None,
            "deactivate" if is_numbered else None,
            coordinator_bind_address=coordinator,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
        )
    except (ValueError, RuntimeError, KeyError) as error:
        advice = "" if is_numbered else " Give --num-processes and --process-id."
        raise ValueError(f"Cannot join the run at {coordinator}: {error}{advice}") from error
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        cause = describe_error(error)
        if "gloo" in cause.lower():
            cause = "Another process of this run has stopped. Start them all again with --resume."
        elif not isinstance(error, EXPECTED_ERRORS):
            traceback.print_exc()
        print(f"fnn: {cause}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # An orderly exit would wait for the others, who are waiting for this one.
    jax.distributed.shutdown()


def _addresses(cluster: Cluster) -> tuple[str, str]:
    """Where the coordinator is, and where this process is to listen for gradients."""
    # Left to pick the addresses, JAX would listen on every interface, with no authentication.
    host, _, port = (given := cluster.coordinator or "").rpartition(":")
    if not host or not port.isdigit():
        raise ValueError(
            "Several processes need --coordinator HOST:PORT, where process 0 is to listen"
            + (f", and {given!r} is not one." if given else ".")
        )
    name = host.strip("[]")
    try:
        family, kind, _, _, address = socket.getaddrinfo(name, 1, type=socket.SOCK_DGRAM)[0]
    except socket.gaierror as error:
        raise ValueError(f"--coordinator {given}: cannot find {name}: {error.strerror}.") from error
    # Debian's /etc/hosts gives a machine's own name an address that no other machine can reach.
    if ip_address(address[0]).is_loopback and name.lower() not in ("localhost", address[0]):
        if listen := cluster.listen:
            return f"[{listen}]:{port}" if ":" in listen else f"{listen}:{port}", listen
        if not _all_on_this_machine(cluster):
            raise ValueError(
                f"On this machine {name} means {address[0]}, which other machines cannot reach. "
                f"Give its network address, as --coordinator ADDRESS:{port} or --listen ADDRESS, "
                f"or --coordinator localhost:{port} if every process runs here."
            )
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # Nothing is sent. It finds this end of the route.
        return given, cluster.listen or probe.getsockname()[0]


def _all_on_this_machine(cluster: Cluster) -> bool:
    here = os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE", "1")
    return here == str(cluster.processes) or os.environ.get("SLURM_NNODES") == "1"
