"""Print a script with which a shell completes commands, flags and their values."""

from typing import Literal

from slotwise.cli import arguments, commands
from slotwise.cli.options import GeneralFlags, Option, options
from slotwise.cli.sources import presets
from slotwise.core.settings import Settings
from slotwise.core.settings.flag import Section, operand

# Where it offers nothing, the shell completes the names of files.
BASH = """\
_slotwise() {{
    local word=${{COMP_WORDS[COMP_CWORD]}} before=${{COMP_WORDS[COMP_CWORD - 1]}}
    local command=${{COMP_WORDS[1]}} offers=
    [[ $command == -* || $COMP_CWORD == 1 ]] && command=serve
    [[ $word == -* ]] && before=-
    case "$command $before" in
{cases}
    esac
    [[ $COMP_CWORD == 1 && $word != -* ]] && offers="{commands}"
    COMPREPLY=($(compgen -W "$offers" -- "$word"))
}}
complete -o default -F _slotwise slotwise"""
ZSH = "autoload -U +X bashcompinit && bashcompinit"


class Flags(Section):
    """Completion"""

    shell: Literal["bash", "zsh"] = operand("SHELL", "The shell.")


def run(words: list[str]) -> int:
    flags = arguments.read(Flags, words, "completion")
    cases = (
        f'        "{name} {before}") offers="{" ".join(offers)}" ;;'
        for name in commands.names()
        for before, offers in _offers(name).items()
        if offers
    )
    script = BASH.format(cases="\n".join(cases), commands=" ".join([*commands.names(), "help"]))
    print(f"{ZSH}\n{script}" if flags.shell == "zsh" else script)
    return 0


def _offers(command: str) -> dict[str, list[str]]:
    """By the word before. A dash stands for any word before one that starts with a dash."""
    offers: dict[str, list[str]] = {"-": []}
    model = getattr(commands.load(command), "Flags", Settings)
    for option in options(GeneralFlags) + options(model):
        if option.flag.operand:
            offers.setdefault(command, _values(option))
        else:
            offers["-"] += option.names + option.negations
            offers |= dict.fromkeys(option.names, _values(option))
    return offers | {"--preset": list(presets())}


def _values(option: Option) -> list[str]:
    return [leaf for leaf in option.leaves if isinstance(leaf, str)]
