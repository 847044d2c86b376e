#!/busybox sh
# Process 1 of a guest. tools/vm.py packs it with two files: `shares`, with a 9p tag and a mount
# point on each line, and `command`. An error ends it, which stops the guest with no exit status.
# tools/here.py runs it too, in new namespaces of a machine that is already up.
set -e

assemble_root() {
	mkdir -p /dev /proc /layers /new
	mount -t devtmpfs dev /dev
	mount -t proc proc /proc
	for module in /modules/*; do insmod "$module"; done

	# A new root rather than a chroot, in which the kernel refuses user namespaces. Only the
	# shares come from the host, so the directories above them are open to every user.
	mount -t tmpfs -o mode=755,size=75% root /new
	mount -t tmpfs -o size=75% layers /layers
	cd /new
	mkdir dev home mnt proc root run srv sys tmp
	mount -t tmpfs -o mode=755 run run
	mount -t tmpfs -o size=75% tmp tmp
	for directory in bin lib lib64 sbin; do ln -s "usr/$directory" "$directory"; done
	while read -r tag path; do
		layer=/layers/$tag
		mkdir -p "$layer/host" "$layer/upper" "$layer/work" "/new$path"
		mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000,access=any \
			"$tag" "$layer/host"
		mount -t overlay -o "lowerdir=$layer/host,upperdir=$layer/upper,workdir=$layer/work" \
			overlay "/new$path"
	done </shares

	mkdir run/guest run/lock
	cp /busybox /init /command run/guest
	mount --move /dev dev
	mount --move /proc proc
	exec switch_root /new /run/guest/busybox sh /run/guest/init run
}

prepare_system() {
	mkdir /dev/pts /dev/shm
	mount -t sysfs sys /sys
	mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts /dev/pts
	mount -t tmpfs shm /dev/shm
	mount -t cgroup2 cgroup2 /sys/fs/cgroup
	mount -t securityfs securityfs /sys/kernel/security
	ln -s /proc/self/fd /dev/fd
	ln -s fd/0 /dev/stdin
	ln -s fd/1 /dev/stdout
	ln -s fd/2 /dev/stderr
}

disown_host() {
	hostname guest
	ip link set lo up
	# The host's accounts, without their passwords, which QEMU may be unable to read anyway.
	rm -f /etc/hosts /etc/resolv.conf /etc/shadow* /etc/gshadow* /etc/.pwd.lock
	printf '127.0.0.1 localhost guest\n::1 localhost\n' >/etc/hosts
	echo 'nameserver 127.0.0.1' >/etc/resolv.conf
	sed 's/:.*/:*:::::::/' /etc/passwd >/etc/shadow
	chmod 600 /etc/shadow
}

# None of the host's own services, disks or identity.
boot_systemd() {
	rm -rf /etc/systemd/system/* /etc/systemd/*.conf* /etc/fstab /etc/crypttab /etc/init.d \
		/etc/hostname /var/log/journal /usr/lib/systemd/system-generators
	tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
	(
		until [ -e /run/systemd/private ]; do sleep 0.1; done
		/usr/bin/systemctl is-system-running --wait >/dev/null || true
		run_command
	) &
	exec /usr/lib/systemd/systemd --unit=sysinit.target
}

# Gives this mount namespace a guest's files. The root stays, as the daemon compares it with
# process 1's.
cover_root() {
	mount -t tmpfs -o mode=700 layers /dev/shm
	cp busybox init command shares /dev/shm
	cd /dev/shm
	while read -r tag path; do
		mkdir -p "$tag/upper" "$tag/work" "$tag/merged"
		mount -t overlay -o "lowerdir=$path,upperdir=$PWD/$tag/upper,workdir=$PWD/$tag/work" \
			overlay "$tag/merged"
	done <shares
	for directory in /home /mnt /root /run /srv /tmp /sys/fs/bpf; do
		umount -l "$directory" 2>/dev/null || true
	done
	for directory in /home /mnt /root /run /srv; do mount -t tmpfs -o mode=755 empty "$directory"; done
	mount -t tmpfs tmp /tmp
	while read -r tag path; do
		mkdir -p "$path"
		mount --move "$tag/merged" "$path"
	done <shares
	mkdir /run/guest /run/lock
	cp busybox init command /run/guest
	cd /run/guest
	umount -l /dev/shm
	mount -t tmpfs shm /dev/shm
}

# Only what the command started shares our new UTS namespace.
end_stragglers() {
	for process in /proc/[0-9]*; do
		if [ "$process" != /proc/$$ ] && [ "$process/ns/uts" -ef /proc/$$/ns/uts ]; then
			kill -KILL "${process#/proc/}" 2>/dev/null || true
		fi
	done
}

run_here() {
	trap end_stragglers EXIT
	trap 'exit 130' INT TERM HUP
	setsid ./busybox sh command &
	wait $!
}

# Ports are numbered by tools/vm.py, and appear a moment after their driver.
port() {
	until [ -e /dev/vport*p"$1" ]; do sleep 0.05; done
	echo /dev/vport*p"$1"
}

run_command() {
	status=0
	report=$(port 1)
	echo booted >"$report"
	cd /run/guest
	if [ -n "$interactive" ]; then
		setsid -c ./busybox sh command <>/dev/hvc0 >&0 2>&0 || status=$?
	else
		# A port can be open only once, so the command gets pipes, which /dev/stdout can reopen.
		mkfifo -m 666 stdout stderr
		cat stdout >"$(port 2)" &
		relays=$!
		cat stderr >"$(port 3)" &
		relays="$relays $!"
		setsid ./busybox sh command </dev/null >stdout 2>stderr || status=$?
		# Stragglers would hold the pipes open. The relays drain them once all are gone.
		kill -STOP -1
		read -r self _ </proc/self/stat
		for process in /proc/[0-9]*; do
			case " 1 $self $relays " in
			*" ${process#/proc/} "*) ;;
			*) kill -KILL "${process#/proc/}" 2>/dev/null || true ;;
			esac
		done
		kill -CONT $relays 2>/dev/null || true
		wait $relays || true
	fi
	echo "$status" >"$report"
	reboot -fn
}

case $1 in
run)
	prepare_system
	disown_host
	if [ -n "$systemd" ]; then boot_systemd; else run_command; fi
	;;
here)
	cover_root
	disown_host
	run_here
	;;
*)
	# busybox runs its own applets through /proc/self/exe.
	/busybox mkdir -p /bin
	/busybox --install -s /bin
	assemble_root
	;;
esac
