"""`completion`: the scripts by which shells complete commands and options."""

import click
lazy from click.shell_completion import shell_complete

_PROGRAM, _VARIABLE = "ebpf-agent", "_EBPF_AGENT_COMPLETE"


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a script that completes commands in a shell.

    \b
    bash  In ~/.bashrc:  eval "$(ebpf-agent completion bash)"
    zsh   In ~/.zshrc, after compinit:  eval "$(ebpf-agent completion zsh)"
    fish  In ~/.config/fish/config.fish:  ebpf-agent completion fish | source
    """
    shell_complete(context.find_root().command, {}, _PROGRAM, _VARIABLE, f"{shell}_source")
