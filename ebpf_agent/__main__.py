from ebpf_agent.cli.main import main

main(prog_name="ebpf-agent")
