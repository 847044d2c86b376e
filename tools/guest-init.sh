#!/busybox sh
# Process 1 of a guest. tools/vm.py packs it with two files: `shares`, with a 9p tag and a mount
# point on each line, and `command`. An error ends it, which stops the guest with no exit status.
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
	hostname guest
	ip link set lo up
	# The host's accounts, without their passwords, which QEMU may be unable to read anyway.
	rm -f /etc/hosts /etc/resolv.conf /etc/shadow* /etc/gshadow* /etc/.pwd.lock
	printf '127.0.0.1 localhost guest\n::1 localhost\n' >/etc/hosts
	echo 'nameserver 127.0.0.1' >/etc/resolv.conf
	sed 's/:.*/:*:::::::/' /etc/passwd >/etc/shadow
	chmod 600 /etc/shadow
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
		for process in /proc/[0-9]*; do
			case " 1 $relays " in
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

if [ "$1" = run ]; then
	prepare_system
	run_command
else
	# busybox runs its own applets through /proc/self/exe.
	/busybox mkdir -p /bin
	/busybox --install -s /bin
	assemble_root
fi
