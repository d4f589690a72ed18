"""`heldout demo`."""

import argparse
import contextlib

from console.cli.options import DEFAULT_PORT, add_address, add_data_dir, add_offer, count
from console.services.folder import DataFolder, ServiceError
from heldout.cli.base import Commands


def register(commands: Commands) -> None:
    parser = commands.add_parser("demo", help="start everything, run the quickstart recipe, and keep serving")
    add_data_dir(parser)
    add_address(parser)
    add_offer(parser)
    parser.add_argument("--tasks", metavar="N", type=count, help="held-out tasks (default: the recipe's 200)")
    parser.add_argument("--steps", metavar="N", type=count, help="training steps (default: the recipe's)")
    parser.add_argument("--exit", action="store_true", help="stop after the verdict; the status is 1 without one")
    parser.set_defaults(handler=demo, port=None)


def demo(args: argparse.Namespace) -> int:
    from console.services.servers import WorkerOptions
    from console.services.stack import running_stack

    folder = DataFolder.locate(args.data_dir)
    port = _usual_or_any_port(args.host) if args.port is None else args.port
    offer = WorkerOptions(args.price_per_hour, args.slots)
    print(f"Starting Heldout, with its data in {folder.path}", flush=True)
    has_verdict = False
    with contextlib.suppress(KeyboardInterrupt), running_stack(folder, args.host, port, offer) as stack:
        from console.cli.quickstart import run_quickstart

        has_verdict = run_quickstart(stack, args.price_per_hour, {"tasks": args.tasks, "steps": args.steps})
        if not args.exit:
            print(f"Heldout is still serving at {stack.url}. Ctrl-C stops it.", flush=True)
            stack.serve()
    return 0 if has_verdict else 1


def _usual_or_any_port(host: str) -> int:
    from console.services.servers import Endpoint

    try:
        return Endpoint.free(host, DEFAULT_PORT).port
    except ServiceError:
        return 0
