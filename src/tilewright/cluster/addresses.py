"""Which addresses may be used. A worker runs whatever it is sent, so beyond loopback all need TLS.

Everything is decided from the text: no name is looked up, and no socket is opened.
"""

import ipaddress
import re

from tilewright.errors import InputError

LOOPBACK = "127.0.0.1"
PORT = 8786

_ADDRESS = re.compile(
    r"(?:(?P<scheme>tcp|tls)://)?(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<host>[a-z0-9_.-]+))(?::(?P<port>[0-9]{1,5}))?/?"
)
_CERTIFICATES = "Make certificates with `tilewright certificates FOLDER`, and give --certificates FOLDER."


def scheduler_address(text: str, tls: bool) -> str:
    """In full, from `[tcp://|tls://]HOST[:PORT]`."""
    match = isinstance(text, str) and _ADDRESS.fullmatch(text.strip().lower())
    if not match or not 0 < int(match["port"] or PORT) < 1 << 16 or (match["v6"] and not _ip(match["v6"])):
        raise InputError(
            f"{text!r} is not a scheduler's address, such as tcp://127.0.0.1:8786 or tls://HOST:8786."
        )
    if match["scheme"] == "tls" and not tls:
        raise InputError(f"{text} needs certificates. Give those of its cluster with --certificates FOLDER.")
    if match["scheme"] == "tcp" and tls:
        raise InputError(f"{text} would not use the certificates. Write tls:// instead, or leave them out.")
    return _spelt(match["v6"] or match["host"], int(match["port"] or PORT), tls)


def listening_address(host: str, port: int, tls: bool) -> str:
    """Only one interface's own number will do: for any other, Dask would probe the Internet to find one."""
    if not (isinstance(host, str) and (_ip(host := host.lower().strip("[]")) or host == "localhost")):
        raise InputError(f"the host to listen on is an IP address of this machine, not {host!r}.")
    if type(port) is not int or not 0 <= port < 1 << 16:
        raise InputError(f"a port is a whole number up to 65535, or 0 for any free one, not {port!r}.")
    return _spelt(host, port, tls)


def is_loopback(address: str) -> bool:
    """Of an address that was spelt here."""
    ip = _ip(address.partition("://")[2].rpartition(":")[0].strip("[]"))
    return bool(ip and ip.is_loopback)


def _spelt(host: str, port: int, tls: bool) -> str:
    ip = _ip(LOOPBACK if host == "localhost" else host)
    if ip and ip.is_unspecified:
        raise InputError(f"{host} stands for every interface. Give the address of one, such as {LOOPBACK}.")
    if not (tls or (ip and ip.is_loopback)):
        raise InputError(
            f"{host} is not a loopback address. A worker runs whatever it is sent, so between machines "
            f"both ends must prove who they are. {_CERTIFICATES}"
        )
    return f"{'tls' if tls else 'tcp'}://{f'[{ip}]' if ip and ip.version == 6 else ip or host}:{port}"


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(ip, "ipv4_mapped", None) or ip
