"""A router that is lost after so many bytes."""

import socket
import threading
from contextlib import contextmanager, suppress

from baton import Client


def _carry(source, target, limit):
    with suppress(OSError):
        while limit > 0 and (data := source.recv(min(limit, 2**16))):
            target.sendall(data)
            limit -= len(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


@contextmanager
def breaking(address, num_bytes, num_asked_bytes=2**40):
    """Yields an address that leads to this one for one connection, and for that much of each direction."""
    host, _, port = address.rpartition(":")

    def serve():
        with suppress(OSError), listener.accept()[0] as client, socket.create_connection((host, int(port))) as router:
            listener.close()
            asking = threading.Thread(target=_carry, args=(client, router, num_asked_bytes), daemon=True)
            asking.start()
            _carry(router, client, num_bytes)
            asking.join()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


def in_order(addresses, kind=Client):
    """A client that begins with the first."""
    client = kind(addresses)
    client._routers._turn = -1
    return client
