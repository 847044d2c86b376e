# yaml-language-server: $schema=../docs/policy.schema.json
# An MCP server on standard input and output, installed in /opt/mcp, that serves one directory and
# calls one API. Have the client start it as:
#   ebpf-agent run --id files --profile mcp-server --workspace DIR -- /opt/mcp/bin/server
version: 1

profiles:
  mcp-server:
    extends: baseline
    rules:
      - id: own-programs                   # no shell, so an injected command has nothing to run it
        exec: {program: [/opt/mcp/**, /usr/bin/env, /usr/bin/node, /usr/bin/python3*]}
        action: allow

      - id: no-secrets
        file: {path: ["**/.env", "**/.env.*"], access: read}
        action: deny
        reason: This file holds secrets.
      - id: served-files
        file: {path: ["${workspace}/**", /dev/null]}
        action: allow
      - id: runtime
        file:
          path: [/opt/mcp/**, /usr/**, /etc/ld.so.cache, /etc/locale.alias, /etc/python3*/**,
                 /etc/ssl/certs/**, /etc/ssl/openssl.cnf, /etc/hosts, /etc/host.conf, /etc/gai.conf,
                 /etc/resolv.conf, /etc/nsswitch.conf, /etc/passwd, /run/systemd/resolve/*,
                 /proc/**, /sys/**, /dev/urandom]
          access: read
        action: allow

      - id: upstream
        connect: {host: api.example.com, port: 443}
        action: allow
    default: {exec: deny, file: deny, connect: deny, listen: deny, socket: deny}
