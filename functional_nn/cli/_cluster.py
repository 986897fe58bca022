"""Joining the other processes of a run, and leaving when one of them is lost."""

import os
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from functional_nn.cli._errors import EXPECTED_ERRORS, describe_error

_HEARTBEAT_SECONDS = 30
# The others wait at the end while one process writes the report, which may mean decoding a corpus.
_SHUTDOWN_SECONDS = 24 * 3600


@contextmanager
def joined(
    coordinator: str | None, processes: int | None, process: int | None, listen: str | None
) -> Iterator[None]:
    """Runs the body as one process of several. JAX's cluster detection fills in their numbers."""
    # Left to pick the addresses, JAX would listen on every interface, with no authentication.
    host, _, port = (coordinator or "").rpartition(":")
    if not host or not port.isdigit():
        raise ValueError(
            "Several processes need --coordinator HOST:PORT, where process 0 is to listen"
            + (f", and {coordinator!r} is not one." if coordinator else ".")
        )
    import jax
    from jaxlib import _jax

    listen = listen or _own_address_towards(host.strip("[]"))
    # No public setting reaches gloo's address.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname=listen)
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    jax.distributed.initialize(
        coordinator,
        processes,
        process,
        coordinator_bind_address=coordinator,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
    )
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


def _own_address_towards(host: str) -> str:
    """This machine's address on the network that leads to ``host``. Nothing is sent."""
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]
