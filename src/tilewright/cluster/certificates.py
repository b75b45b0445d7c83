"""The files for mutual TLS: `ca.pem`, and for each role one file with its key and its certificate."""

import os
import warnings
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from tilewright.cluster.extra import from_the_extra
from tilewright.errors import InputError

Role: TypeAlias = Literal["scheduler", "worker", "client"]
Folder: TypeAlias = str | os.PathLike[str]

_AUTHORITY = "ca.pem"
_LIFE = timedelta(days=730)
_CLOCK_ERROR = timedelta(days=1)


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
    with from_the_extra():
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
        warnings.warn(f"other users can read the key in {str(own)!r}. Give it mode 600.", stacklevel=2)
    return security


def certificate_files(folder: Folder | None) -> list[Path]:
    names = (_AUTHORITY, *(f"{role}.pem" for role in get_args(Role)))
    return [] if folder is None else [_folder(folder) / name for name in names]


def _folder(folder: Folder) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"certificates must be the path of a folder, not {folder!r}.")
    return Path(os.fsdecode(folder))


def _generated() -> dict[str, bytes]:
    with from_the_extra():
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
