"""Vagrant accepts the Vagrantfile. tests/hosts runs its provisioning."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_it_is_valid_but_not_without_its_script(tmp_path):
    def validate():
        env = {**os.environ, "VAGRANT_HOME": tmp_path / "home", "VAGRANT_CHECKPOINT_DISABLE": "1"}
        command = ["vagrant", "validate", "--ignore-provider"]
        return subprocess.run(command, cwd=copy, env=env, capture_output=True, text=True)

    copy = shutil.copytree(Path(__file__).parents[2] / "vagrant", tmp_path / "vagrant")
    done = validate()
    assert done.returncode == 0, done.stderr
    assert "debian" in done.stdout and "ubuntu" in done.stdout
    (copy / "provision.sh").unlink()
    assert "provision.sh" in validate().stderr
