"""Who may connect. A worker runs whatever it is sent, so any address beyond loopback needs mutual TLS."""

import ipaddress
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from tilewright.errors import Error, InputError, install_command, warn

LOOPBACK = "127.0.0.1"
PORT = 8786

_ADDRESS = re.compile(
    r"(?:(?P<scheme>tcp|tls)://)?(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<host>[a-z0-9_.-]+))(?::(?P<port>[0-9]{1,5}))?/?"
)
_CERTIFICATES = "Make certificates with `tilewright certificates FOLDER`, and give --certificates FOLDER."

Role: TypeAlias = Literal["scheduler", "worker", "client"]
Folder: TypeAlias = str | os.PathLike[str]

_AUTHORITY = "ca.pem"
_LIFE = timedelta(days=730)
_CLOCK_ERROR = timedelta(days=1)


# Addresses are judged by their text alone: no name is looked up, and no socket is opened.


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
    if isinstance(host, str):
        host = host.lower().strip("[]")
    if not (isinstance(host, str) and (_ip(host) or host == "localhost")):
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
    place = f"[{ip}]" if ip and ip.version == 6 else ip or host
    return f"{'tls' if tls else 'tcp'}://{place}:{port}"


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(ip, "ipv4_mapped", None) or ip


# The files for mutual TLS: `ca.pem`, and for each role one file with its key and its certificate.


def make_certificates(folder: Folder) -> None:
    """Write a new cluster's certificates. The authority's key is thrown away, so no more can be signed."""
    files = {_folder(folder) / name: text for name, text in _generated().items()}
    if present := [path.name for path in files if os.path.lexists(path)]:
        raise InputError(
            f"{os.fspath(folder)!r} already holds {', '.join(present)}, and keys are never overwritten. "
            "Name another folder, or delete those files."
        )
    written: list[Path] = []
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        for path, text in files.items():
            mode = 0o644 if path.name == _AUTHORITY else 0o600
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                written.append(path)
                file.write(text)
    except BaseException as error:
        for path in written:
            path.unlink()
        if not isinstance(error, OSError):
            raise
        raise InputError(
            f"cannot write certificates in {os.fspath(folder)!r}: {error.strerror}. Name another folder."
        ) from error


def security_of(role: Role, folder: Folder | None) -> Any:
    """Dask's `Security`, once the files are known to load."""
    with _needing_the_extra():
        from distributed import Security

    if folder is None:
        return Security(require_encryption=False)
    authority, own = _folder(folder) / _AUTHORITY, _folder(folder) / f"{role}.pem"
    files = {"tls_ca_file": str(authority), f"tls_{role}_cert": str(own), f"tls_{role}_key": str(own)}
    security = Security(require_encryption=True, **files)
    try:
        security.get_connection_args(role)
    except OSError as error:
        raise InputError(
            f"cannot load {_AUTHORITY} and {own.name} from {os.fspath(folder)!r}: {error.strerror or error}. "
            "Copy them from the folder that `tilewright certificates` made."
        ) from error
    if own.stat().st_mode & 0o044:
        warn(f"other users can read the key in {str(own)!r}. Give it mode 600.")
    return security


def certificate_files(folder: Folder | None) -> list[Path]:
    names = (_AUTHORITY, *(f"{role}.pem" for role in get_args(Role)))
    return [] if folder is None else [_folder(folder) / name for name in names]


@contextmanager
def _needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise Error(
            f"working with other machines needs more packages ({error}). "
            f"Install them with: {install_command('cluster')}"
        ) from error


def _folder(folder: Folder) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"certificates must be the path of a folder, not {folder!r}.")
    return Path(os.fsdecode(folder))


def _generated() -> dict[str, bytes]:
    with _needing_the_extra():
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes
        from cryptography.hazmat.primitives.asymmetric import ec
        from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    signer, now, cluster = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC), os.urandom(4).hex()

    def certificate(role: str, key: ec.EllipticCurvePrivateKey) -> bytes:
        own, issuer = (x509.Name.from_rfc4514_string(f"CN=Tilewright {cluster} {x}") for x in (role, "ca"))
        return (
            x509.CertificateBuilder()
            .subject_name(own)
            .issuer_name(issuer)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - _CLOCK_ERROR)
            .not_valid_after(now + _LIFE)
            .add_extension(x509.BasicConstraints(ca=key is signer, path_length=None), critical=True)
            .sign(signer, hashes.SHA256())
            .public_bytes(Encoding.PEM)
        )

    files = {_AUTHORITY: certificate("ca", signer)}
    for role in get_args(Role):
        key = ec.generate_private_key(ec.SECP256R1())
        secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        files[f"{role}.pem"] = secret + certificate(role, key)
    return files
