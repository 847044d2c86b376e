"""The package, installed as its users install it, works away from the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from deploy import install as installer

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]
POLICY = """\
version: 1
profiles:
  coding: {extends: baseline}
"""
IMPORT_EVERYTHING = """\
import importlib, pkgutil, ebpf_agent
for module in pkgutil.walk_packages(ebpf_agent.__path__, "ebpf_agent."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
"""


def run(*command: str | Path, cwd: Path) -> str:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The working tree as a commit, so that uncommitted changes are tested too."""
    directory = tmp_path_factory.mktemp("repository")
    run("git", "init", cwd=directory)
    run("git", f"--work-tree={CHECKOUT}", "add", "--all", cwd=directory)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run("git", *author, "commit", "--no-gpg-sign", "-m", "Snapshot", cwd=directory)
    run("git", "reset", "--hard", cwd=directory)
    return directory


def install_and_use(directory: Path, *requirement: str | Path) -> None:
    venv = directory / "venv"
    run(sys.executable, "-m", "venv", venv, cwd=directory)
    run(venv / "bin/pip", "install", *requirement, cwd=directory)
    use(venv)


def use(venv: Path) -> None:
    directory = venv.parent
    (package,) = venv.glob("lib/*/site-packages/ebpf_agent")
    sources = run("git", "ls-files", "-z", cwd=CHECKOUT / "ebpf_agent").split("\0")
    assert "policy/builtin.yaml" in sources
    assert not [name for name in sources if not (package / name).exists()]
    for name in ("lsm", "fmod_ret", "survey"):
        assert (package / f"kernel/{name}.bpf.o").read_bytes().startswith(b"\x7fELF")
    # Finds a generated file that was left out, or a dependency that only the dev group brings.
    run(venv / "bin/python", "-I", "-c", IMPORT_EVERYTHING, cwd=directory)

    (directory / "policy.yaml").write_text(POLICY)
    policy = [venv / "bin/ebpf-agent", "policy"]
    run(*policy, "validate", "policy.yaml", cwd=directory)
    check = [*policy, "check", "policy.yaml", "--profile", "coding"]
    assert "allow" in run(*check, "read", "/etc/hostname", cwd=directory)


def test_from_a_git_url(repository: Path, tmp_path: Path) -> None:
    install_and_use(tmp_path, f"git+{repository.as_uri()}")


def test_from_a_wheel_with_nothing_to_compile(repository: Path, tmp_path: Path) -> None:
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", repository, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    install_and_use(tmp_path, "--only-binary=:all:", wheel)
    assert not list(tmp_path.glob("venv/lib/*/site-packages/ziglang"))


def test_by_the_installer_which_leaves_the_checkout_clean(
    repository: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(installer, "HERE", repository / "deploy")
    monkeypatch.setattr(installer, "NEXT", tmp_path / "venv")
    run("git", "clean", "-dfx", cwd=repository)
    installer.build(wheels=None)
    use(tmp_path / "venv")
    assert not run("git", "status", "--short", "--ignored", cwd=repository)


def test_the_installer_refuses_a_python_that_others_can_replace(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    (tmp_path / "python").touch()
    tmp_path.chmod(0o777)
    monkeypatch.setattr(installer, "PYTHON", tmp_path / "python")
    with pytest.raises(installer.InstallError, match=f"another user can change {tmp_path}"):
        installer.check_python()
