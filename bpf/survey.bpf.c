/* Runs before the sensor is loaded, to learn what it needs to know of this host. */
#include "kernel.h"

u64 surveyor;

#define ADDRESS_OF(symbol)                                                                         \
	({                                                                                         \
		char name[] = #symbol;                                                             \
		u64 address = 0;                                                                   \
		bpf_kallsyms_lookup_name(name, sizeof name, 0, &address);                          \
		address;                                                                           \
	})

INLINE u64 root_of_init(u32 level)
{
	u64 pid = address_of(bpf_get_current_task_btf()->thread_pid) + level * SIZE(struct upid);
	u64 init = PEEK(struct pid_namespace, PEEK(struct pid, pid, numbers[0].ns), child_reaper);

	return PEEK(struct fs_struct, PEEK(struct task_struct, init, fs), root.dentry);
}

SEC("syscall") int survey(struct host *host)
{
	int mode;

	surveyor = bpf_get_current_pid_tgid();
	host->daemon = surveyor >> 32;
	host->rename_lock = ADDRESS_OF(rename_lock);
	host->mount_lock = ADDRESS_OF(mount_lock);
	host->pid_level = bpf_get_current_task_btf()->thread_pid->level;
	host->root = root_of_init(host->pid_level);
	if (bpf_probe_read_kernel(&mode, sizeof mode, (void *)ADDRESS_OF(preempt_dynamic_mode)))
		mode = -1;
	host->preempt_mode = mode;
	return 0;
}

/* An LSM program attaches without error even where it will never run, so only a refusal shows
 * that a sensor works. These refuse one call, getpgid(), to the process that ran the survey. */
INLINE int canary(void)
{
	return bpf_get_current_pid_tgid() == surveyor ? -EACCES : 0;
}

SEC("lsm/task_getpgid") int lsm(u64 *ctx)
{
	return canary();
}

SEC("fmod_ret/security_task_getpgid") int fmod_ret(u64 *ctx)
{
	return canary();
}

char LICENSE[] SEC("license") = "Dual MIT/GPL";
