# yaml-language-server: $schema=../docs/policy.schema.json
# Records all that `policy learn` and `policy sim` need, and refuses only what baseline does.
version: 1

profiles:
  watch:
    extends: baseline
    record: [exec, read, write, connect]
    rules:
      - id: any-host                       # names are recorded only where a rule asks for them
        connect: {host: "*"}
        action: allow
