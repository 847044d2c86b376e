# yaml-language-server: $schema=../docs/policy.schema.json
# An agent that reads its workspace and the public web, and changes nothing. What it reads can
# leave in a request, so it reads nothing else of a home, and reaches no private network.
version: 1

profiles:
  researcher:
    extends: baseline
    rules:
      - id: no-secrets
        file: {path: ["**/.env", "**/.env.*"]}
        action: deny
        reason: This file holds secrets.
      - id: scratch
        file: {path: [/tmp/tmp*/**, "/tmp/????????", /dev/null, /dev/tty]}   # as tempfile names them
        action: allow
      - id: readable                       # add the directory in which your agent is installed
        file:
          path: ["${workspace}/**", /usr/**, /opt/**, /etc/**, /proc/**, /sys/**, /dev/urandom,
                 /run/systemd/resolve/*]
          access: read
        action: allow

      - id: no-private-networks
        connect:
          address: [127.0.0.0/8, 10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 169.254.0.0/16,
                    100.64.0.0/10, "::1", "fc00::/7", "fe80::/10"]
        action: deny
        reason: A web page could steer the agent to an internal service.
      - id: the-web
        connect: {port: [80, 443]}
        action: allow
    default: {file: deny, connect: deny, listen: deny, socket: deny}
