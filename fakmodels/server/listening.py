"""The socket, and uvicorn on it."""

import gc
import logging
import os
import signal
import socket

import uvicorn
from fastapi import FastAPI

log = logging.getLogger("fakmodels")

STALL_SECONDS = 60  # or a client that stops reading would keep its answer in memory, and hold up the shutdown, for ever


def bind(host: str, port: int) -> socket.socket:
    """Claim the address, so that a port in use is known before a model is loaded. Nothing connects until `run`."""
    if not 0 <= port < 2**16:
        raise ValueError(f"a port is from 0 to 65535, not {port}")
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.socket(family, kind, protocol)
        if os.name == "posix":  # on Windows it would let two servers share a port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux has it, and each connection inherits it
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(STALL_SECONDS * 1000))
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    return listener


def run(app: FastAPI, listener: socket.socket) -> None:
    """Serve until SIGTERM or Ctrl-C, and then until the answers that were begun are finished."""
    host, port = listener.getsockname()[:2]
    gc.freeze()  # or each full collection would stop every client, to look through the objects of torch and the model
    listener.listen()
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", proxy_headers=False))
    signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again when done, which would kill us
    log.info("Listening on http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
    server.run([listener])
