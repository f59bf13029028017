"""`python -m adjoin COMMAND`."""

import argparse
import sys
from collections.abc import Sequence

from adjoin import DeviceError
from adjoin.commands import conformance, devices, precompile

_COMMANDS = {"devices": devices, "conformance": conformance, "precompile": precompile}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m adjoin")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.configure(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    arguments = parser.parse_args(argv)
    try:
        return int(_COMMANDS[arguments.command].run(arguments))
    except DeviceError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    sys.exit(main())
