"""The socket, the token that it calls for, and running until a signal."""

import errno
import ipaddress
import os
import re
import secrets
import socket
from typing import NamedTuple

import uvicorn
from starlette.types import ASGIApp

from frcnn import shell, terminal
from frcnn.errors import UserError

_PORT_REMEDIES = {
    errno.EADDRINUSE: "Stop the program that uses it, or choose another port; port=0 takes a free one.",
    errno.EACCES: "Choose a port from 1024 up, such as port=8000.",
}
_HOST_REMEDY = "Use host=127.0.0.1 for this machine alone, or host=0.0.0.0 for all of its addresses."


class Token(NamedTuple):
    value: str | None
    is_made: bool = False  # one that the user gave is never printed


def listen(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address[:2], family=family)
    except UnicodeError:
        raise UserError(f"host={host} is not a name or an address.\n{_HOST_REMEDY}") from None
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        remedy = _PORT_REMEDIES.get(error.errno or 0, _HOST_REMEDY)
        raise UserError(f"cannot listen on host={host} port={port}: {cause}.\n{remedy}") from None
    # Connections inherit this. Without it, the body of each answer waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def access_token(given: str | None, listener: socket.socket) -> Token:
    if token := given or os.environ.get("FRCNN_TOKEN"):
        if not re.fullmatch(r"[!-~]+", token):
            raise UserError("the token cannot be sent in a header.\nUse ASCII letters, digits and punctuation only.")
        return Token(token)
    if ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        return Token(None)
    return Token(secrets.token_hex(16), is_made=True)


def greeting(listener: socket.socket, token: Token) -> str:
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    name = socket.gethostname() if address.is_unspecified else f"[{host}]" if address.version == 6 else host
    url = f"http://{name}:{port}"
    shown = token.value if token.is_made else "YOUR_TOKEN"
    header = ["-H", f"Authorization: Bearer {shown}"] if token.value else []
    lines = [f"Serving at {url}"]
    if token.is_made:
        lines += [f"  Token:   {shown} (set FRCNN_TOKEN to keep one)", f"  Page:    {url}/#token={shown}"]
    lines.append(f"  Try:     {shell.join('curl', *header, '-F', 'image=@photo.jpg', f'{url}/detect')}")
    if not address.is_loopback:
        lines.append("Images and the token travel unencrypted, so use a network that you trust.")
    return "\n".join([*lines, "Ctrl-C stops it."])


def serve(app: ASGIApp, listener: socket.socket, token: Token) -> None:
    """At SIGINT or SIGTERM, uvicorn finishes the requests that it has accepted, and then raises the signal again."""

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            terminal.say(greeting(listener, token))

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            if count := len(self.server_state.tasks):
                terminal.say(f"Finishing {terminal.plural(count, 'request')}. Another Ctrl-C drops those that wait.")
            await super().shutdown(sockets)

    Server(uvicorn.Config(app, log_level="error", lifespan="off", ws="none")).run([listener])
