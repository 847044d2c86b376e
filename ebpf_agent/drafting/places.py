"""What is known of a Linux host's directories: where a wildcard is harmless, and where it is not.

A path is a tuple of names. Its first is "" for the root, "~" for a home, or "${workspace}".
"""

import re

Path = tuple[str, ...]

WORKSPACE = "${workspace}"
MAX_DEPTH = 100  # names in a path that gets a pattern of its own

# No wildcard grants these, wherever they are.
SECRET_FILES = (
    ".env",
    ".env.*",
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".pgpass",
    ".git-credentials",
    "credentials",
    "credentials.json",
    "credentials.toml",
    "id_rsa",
    "id_ecdsa",
    "id_ed25519",
    "*.key",
    "*.pem",
    "*.p12",
    "*.tfstate",
    "krb5cc_*",
)
SECRET_TREES = ".ssh", ".aws", ".gnupg", "secrets"
SECRETS = (*(f"**/{name}" for name in SECRET_FILES), *(f"**/{name}/**" for name in SECRET_TREES))
_SECRET_FILE = re.compile("|".join(map(re.escape, SECRET_FILES)).replace(r"\*", ".*"), re.DOTALL)

_SECRET_DIRECTORY = re.compile(
    r"/(\.(ssh|gnupg|aws|azure|oci|kube|docker|aasm|mozilla|password-store)|ssh|kubernetes|rancher"
    r"|kubelet|pki|keyrings|[^/]*(secret|credential|password)[^/]*|private|vault|keys?|tokens?)/",
    re.IGNORECASE,
)
_SOFTWARE = re.compile(
    r"((/usr(/local)?)?/(lib(32|64|exec)?|s?bin|share|include)"
    r"|/etc/ssl/certs|/etc/fonts|/nix/store|/sys/devices/system/(cpu|node)"
    r"|.*?/(lib(64)?/python3\.\d+|(site|dist)-packages|node_modules)"
    r"|~/(\.rustup/toolchains|\.cargo/registry|go/pkg/mod))(?=/)",
    re.DOTALL,
)
# Directories whose entries have little to do with each other, or hold settings with credentials.
_MIXED = re.compile(
    r"(|~|/(home|root|opt|srv|mnt|media|tmp|snap|lib[^/]*|s?bin|nix(/store)?)"
    r"|/var(/[^/]*)?|/usr(/local)?(/[^/]*)?|/sys(/[^/]*){0,2}|/(etc|run|dev|proc|boot|var/run)/.*"
    r"|/(etc|run|dev|proc|boot)|/usr/local/etc/.*|~/\.[^/]*|~/\.config/.*|~/\.local/[^/]*(/[^/]*)?"
    r"|~/\.cache/huggingface|~/snap(/.*)?)/",
    re.DOTALL,
)
_HOME = re.compile(r"/root(?=/|\Z)|/home/[^/]+")
_OWN_PROCESS = re.compile(r"\A/proc/(thread-)?self(?=/|\Z)")  # which no pattern may name
TEMPORARY = ("", "tmp"), ("", "var", "tmp"), ("", "dev", "shm")


def locate(path: str, workspace: str | None) -> Path:
    if workspace and f"{path}/".startswith(f"{workspace}/"):
        return WORKSPACE, *path[len(workspace) :].split("/")[1:]
    if home := _HOME.match(path):
        return "~", *path[home.end() :].split("/")[1:]
    return tuple(_OWN_PROCESS.sub("/proc/1", path).rstrip("/").split("/"))


def is_secret(name: str) -> bool:
    return name in SECRET_TREES or bool(_SECRET_FILE.fullmatch(name))


def in_secret_tree(path: Path) -> bool:
    return not set(path).isdisjoint(SECRET_TREES)


def holds_secrets(directory: Path) -> bool:
    return bool(_SECRET_DIRECTORY.search(_text(directory)))


def is_mixed(directory: Path) -> bool:
    return bool(_MIXED.fullmatch(_text(directory)))


def software_tree(directory: Path) -> Path | None:
    """Return the tree of installed code that a directory is in, or is."""
    found = _SOFTWARE.match(_text(directory))
    return tuple(found[0].split("/")) if found else None


def _text(directory: Path) -> str:
    return "/".join(directory) + "/"
