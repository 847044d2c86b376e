"""Where the daemon and its clients find each other."""

import os
from pathlib import Path

RUN_DIR = Path(os.environ.get("EBPF_AGENT_RUN_DIR") or "/run/ebpf-agent")
API_SOCKET = RUN_DIR / "api.sock"
ENROL_SOCKET = RUN_DIR / "enrol.sock"
INNER_DIR = RUN_DIR / "inner"  # for the daemon alone
STATE_DIR = Path("/var/lib/ebpf-agent")
