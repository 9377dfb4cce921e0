"""The command line. Exit status: 0 if all is well, 1 if the answer is no, 2 if the command is wrong."""

import argparse
import json
import sys
import warnings
from collections.abc import Sequence

from ..errors import InvalidArgumentError, WebGPUError
from . import chat, check, explain, info, run, selftest, tune


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torch-webgpu", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (chat, run, info, explain, check, selftest, tune):
        text = module.__doc__ or ""
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=text.splitlines()[0],
            description=text,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if module not in (chat, run, selftest):  # The selftest's report goes to a file.
            command.add_argument("--json", action="store_true", help="print one JSON object")
        command.set_defaults(module=module, parser=command, json=False)
        module.add_arguments(command)
    argv = sys.argv[1:] if argv is None else list(argv)
    chosen = parser.parse_known_args(argv)[0]
    if chosen.module is run:  # All that follows is the command's.
        command_line = argv[2:] if argv[1:2] == ["--"] else argv[1:]
        return run.start(command_line) if command_line else chosen.parser.error("name a command to run")
    args = chosen.parser.parse_intermixed_args(argv[1:])  # Options may stand between the tensors.
    try:
        if chosen.module is chat:  # It has no report, and its warnings are for the user.
            chat.converse(args)
            return 0
        with warnings.catch_warnings(action="ignore"):
            report = chosen.module.run(args)
    except (WebGPUError, OSError) as fault:
        if args.json:
            print(json.dumps({"ok": False, "error": str(fault)}, indent=2))
        else:
            print(f"error: {fault}", file=sys.stderr)
        return 2 if isinstance(fault, InvalidArgumentError) else 1
    print(json.dumps(report, indent=2) if args.json else chosen.module.as_text(report))
    return 0 if report["ok"] else 1
