#!/bin/sh
# Prepares a throwaway VM for `./dev demo --here` and `./dev test --here`. The Vagrantfile runs it
# as root, with the checkout and the user who owns that.
set -eu

if [ "$#" != 3 ] || [ "$1" != --throwaway ] || ! systemd-detect-virt --quiet --vm; then
	echo "provision.sh is for a VM that you can throw away. Run \`vagrant up\` instead." >&2
	exit 2
fi
checkout=$2 user=$3

# Ubuntu would refuse the tests their user namespaces.
echo -kernel.apparmor_restrict_unprivileged_userns=0 >/etc/sysctl.d/90-ebpf-agent-tests.conf
systemctl restart systemd-sysctl

if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 15))'; then
	apt-get -q update
	apt-get -q install -y pipx
	UV_PYTHON_INSTALL_DIR=/opt/python UV_PYTHON_BIN_DIR=/usr/local/bin \
		pipx run uv python install --default 3.15
fi

cd "$checkout"
runuser -u "$user" -- ./dev build
install -m 644 /etc/machine-id /etc/ebpf-agent-throwaway
