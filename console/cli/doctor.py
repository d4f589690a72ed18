import argparse
import json
from dataclasses import asdict

from console.cli.options import Commands, add_data_dir
from console.services.folder import DataFolder


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "doctor", help="check a console or a worker's host, and say what to fix", epilog="Exit status: 1 on a failure."
    )
    add_data_dir(parser)
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.set_defaults(handler=doctor)


def doctor(args: argparse.Namespace) -> int:
    from console.services.database import load_django, require_console

    folder = DataFolder.locate(args.data_dir)
    require_console(folder)
    load_django(folder)

    from console.operations.doctor import findings_of

    findings = list(findings_of(folder))
    lines = (f"{each.result:8} {each.name:12} {each.detail}" for each in findings)
    print(json.dumps([asdict(each) for each in findings], indent=2) if args.json else "\n".join(lines))
    return int(any(each.result == "failed" for each in findings))
