# yaml-language-server: $schema=../docs/policy.schema.json
# An agent that edits and tests one project. It reaches its model, the code host and the package
# mirror, and no other host: put yours in place of example.com.
version: 1

profiles:
  coding:
    extends: baseline
    rules:
      - id: no-force-push
        exec: {program: "**/git", args: [push, "--force*"]}
        action: deny
        reason: Rewriting a shared branch is for a person.
      - id: no-force-push-short
        exec: {program: "**/git", args: [push, -f]}
        action: deny
        reason: Rewriting a shared branch is for a person.
      - id: no-root
        exec: {program: ["**/sudo", "**/su", "**/doas", "**/pkexec"]}
        action: deny
        reason: The project must build without root.

      - id: env-templates
        file: {path: ["**/.env.example", "**/.env.sample"], access: read}
        action: allow
      - id: no-secrets
        file: {path: ["**/.env", "**/.env.*", ~/.netrc, ~/.pypirc, ~/.gnupg/**], access: read}
        action: deny
        reason: This file holds secrets.
      - id: writable                       # add the directory in which your agent keeps its state
        file:
          path: ["${workspace}/**", /tmp/**, /var/tmp/**, /dev/shm/**, ~/.cache/**, ~/.npm/**,
                 /dev/null, /dev/tty, /dev/ptmx, /dev/pts/*]
          access: write
        action: allow
      - id: no-other-writes
        file: {path: /**, access: write}
        action: deny
        reason: Change only the workspace.

      - id: services
        connect: {host: [llm.example.com, git.example.com, packages.example.com], port: 443}
        action: allow
      - id: local-servers
        connect: {address: [127.0.0.0/8, "::1"]}
        action: allow
      - id: serve-locally
        listen: {address: [127.0.0.0/8, "::1"]}
        action: allow
      - id: serve-in-tmp
        listen: {socket: [/tmp/**, "${workspace}/**", "@*"]}
        action: allow
    default: {connect: deny, listen: deny}
