/* The sensor: built once for the BPF LSM, and once with FMOD_RET for kernels where that is off.
 *
 * Each hook finds the process's tag (identity.h), names the target (names.h), runs the name through
 * the policy's automata (automata.h), weighs the rules that match (verdicts.h), and asks
 * (holds.h), reports (reports.h) and acts (operation.h). */
#include "tasks.c"
#include "discovery.c"
#include "files.c"
#include "renames.c"
#include "exec.c"
#include "sockets.c"
#include "packets.c"
#include "guards.c"
#include "holds.c"

/* The kernel lends these helpers only to programs that declare a GPL-compatible licence. */
char LICENSE[] SEC("license") = "Dual MIT/GPL";
