# yaml-language-server: $schema=../docs/policy.schema.json
# An agent in a CI job, where nobody is watching and the input may be a stranger's. It builds the
# checkout, and can't change the pipeline or reach the runner's metadata service.
version: 1

profiles:
  ci:
    extends: baseline
    rules:
      - id: no-metadata-service
        connect: {address: [169.254.0.0/16, "fd00:ec2::254"]}
        action: kill-agent
        reason: The metadata service hands out the runner's cloud credentials.
      - id: services
        connect: {host: [llm.example.com, git.example.com, packages.example.com], port: 443}
        action: allow
      - id: test-servers
        connect: {address: [127.0.0.0/8, "::1"]}
        action: allow
      - id: serve-locally
        listen: {address: [127.0.0.0/8, "::1"]}
        action: allow
      - id: serve-in-tmp
        listen: {socket: [/tmp/**, "${workspace}/**", "@*"]}
        action: allow

      - id: no-root
        exec: {program: ["**/sudo", "**/su", "**/doas", "**/pkexec"]}
        action: deny
        reason: Root could read the runner's own credentials.
      - id: no-runner-credentials
        file: {path: ["**/.credentials", "**/.credentials_rsaparams", /etc/gitlab-runner/**]}
        action: deny
        reason: These register the runner.

      - id: no-pipeline-changes
        file:
          path: ["${workspace}/.github/workflows/**", "${workspace}/.gitlab-ci.yml"]
          access: write
        action: deny
        reason: A changed pipeline would run with the repository's secrets.
      - id: writable
        file:
          path: ["${workspace}/**", /tmp/**, /dev/shm/**, ~/.cache/**, ~/.npm/**, /dev/null]
          access: write
        action: allow
      - id: no-other-writes
        file: {path: /**, access: write}
        action: deny
        reason: The next job uses this runner too.
    default: {connect: deny, listen: deny}
