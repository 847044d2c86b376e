"""The node's Ed25519 key, and the statements that it signs.

Signing calls the libcrypto that `hashlib` has already loaded. `cryptography`, which checks the
signatures in `audit verify`, would add 6 MB to the daemon.
"""

import ctypes
import hmac
import os
import weakref
from base64 import b64encode
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from hashlib import sha256
from pathlib import Path

from ebpf_agent.errors import Error

PRIVATE_KEY = "audit.key"
PUBLIC_KEY = "audit.pub"

_NID_ED25519 = 1087
_KEY_SIZE, _SIGNATURE_SIZE = 32, 64
_PUBLIC_KEY_INFO = bytes.fromhex("302a300506032b6570032100")  # RFC 8410's DER, up to the key
_FUNCTIONS = {
    "EVP_PKEY_new_raw_private_key": (c_void_p, c_int, c_void_p, c_char_p, c_size_t),
    "EVP_PKEY_get_raw_public_key": (c_int, c_void_p, c_char_p, POINTER(c_size_t)),
    "EVP_PKEY_free": (None, c_void_p),
    "EVP_MD_CTX_new": (c_void_p,),
    "EVP_MD_CTX_free": (None, c_void_p),
    "EVP_DigestSignInit": (c_int, c_void_p, c_void_p, c_void_p, c_void_p, c_void_p),
    "EVP_DigestSign": (c_int, c_void_p, c_char_p, POINTER(c_size_t), c_char_p, c_size_t),
}


def statement(kind: str, *fields: object) -> bytes:
    """What is signed. The kind keeps one signature from passing for another."""
    words = (
        sha256(each).hexdigest() if isinstance(each, bytes) else ascii(each) for each in fields
    )
    return " ".join(("ebpf-agent", kind, *words)).encode()


class Key:
    def __init__(self, directory: Path) -> None:
        """Reads the key, or makes one."""
        self._directory, path = directory, directory / PRIVATE_KEY
        try:
            seed = path.read_bytes()
        except FileNotFoundError:  # `exists` is false after any error, which would cost the key
            _write(path, seed := os.urandom(_KEY_SIZE))
        self._library = _libcrypto()
        self._key = self._library.EVP_PKEY_new_raw_private_key(_NID_ED25519, None, seed, len(seed))
        if not self._key:
            raise Error(f"{path} is not an Ed25519 key. Restore it, or remove it to get a new one.")
        weakref.finalize(self, self._library.EVP_PKEY_free, self._key)
        public = ctypes.create_string_buffer(_KEY_SIZE)
        self._library.EVP_PKEY_get_raw_public_key(self._key, public, byref(c_size_t(_KEY_SIZE)))
        self.public = public.raw

    def publish(self) -> None:
        path, text = self._directory / PUBLIC_KEY, b64encode(_PUBLIC_KEY_INFO + self.public)
        pem = b"-----BEGIN PUBLIC KEY-----\n%b\n-----END PUBLIC KEY-----\n" % text
        if not path.exists() or path.read_bytes() != pem:
            _write(path, pem)

    def sign(self, kind: str, *fields: object) -> bytes:
        library, message = self._library, statement(kind, *fields)
        signature, size = ctypes.create_string_buffer(_SIGNATURE_SIZE), c_size_t(_SIGNATURE_SIZE)
        context = library.EVP_MD_CTX_new()
        signed = (
            context
            and library.EVP_DigestSignInit(context, None, None, None, self._key) == 1
            and library.EVP_DigestSign(context, signature, byref(size), message, len(message)) == 1
        )
        library.EVP_MD_CTX_free(context)
        if not signed:
            raise Error("OpenSSL could not sign the audit log with Ed25519.")
        return signature.raw

    def signed(self, kind: str, *row: object) -> bool:
        """Whether the last field is this key's signature of the rest, of which there is but one."""
        *fields, signature = row
        return isinstance(signature, bytes) and hmac.compare_digest(
            signature, self.sign(kind, *fields)
        )


@cache
def _libcrypto() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libcrypto.so.3")
    except OSError as error:
        raise Error(f"Signing the audit log needs OpenSSL 3 (libssl3): {error}") from error
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _write(path: Path, data: bytes) -> None:
    draft = path.with_suffix(".draft")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
