version: 1

profiles:
  coding:
    extends: baseline              # built in: protects SSH keys and other credentials
    rules:
      - id: no-customer-database
        connect: {address: 127.0.0.66}
        action: deny
        reason: The customer database is not for agents.
      - id: check-deploys
        exec: {program: /usr/local/bin/deploy}
        action: review             # it starts, and is killed if the decider says no
        decider: gate
      - id: ask-before-deleting
        exec: {program: /usr/bin/rm, args: ["-r*"]}
        action: ask                # it waits, and starts only if a person says yes
        decider: human
        reason: A person confirms each recursive delete.

deciders:
  gate: {kind: agentguard, address: "127.0.0.1:9443", timeout: 20s}
