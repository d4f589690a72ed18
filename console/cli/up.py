import argparse
import contextlib
from urllib.parse import urlsplit

from console.cli.options import Commands, add_address, add_data_dir, add_offer
from console.services.folder import DataFolder


def register(commands: Commands) -> None:
    parser = commands.add_parser("up", help="run the database, broker, web server and a worker, until Ctrl-C")
    add_data_dir(parser)
    add_address(parser)
    add_offer(parser)
    parser.add_argument("--no-worker", action="store_true", help="leave the runs to `heldout worker` elsewhere")
    parser.add_argument("--restarted", action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(handler=up)


def up(args: argparse.Namespace) -> int:
    from console.services.keeper import say
    from console.services.restarts import RestartRequests, start_again
    from console.services.stack import WATCH_SECONDS, running_stack
    from console.services.worker import Offer

    folder = DataFolder.locate(args.data_dir)
    offer = None if args.no_worker else Offer(args.price_per_hour, args.slots)
    print(f"Starting Heldout, with its data in {folder.path}", flush=True)
    restart = RestartRequests(folder)
    with contextlib.suppress(KeyboardInterrupt):
        with (
            running_stack(folder, args.host, args.port, offer, restarted=args.restarted) as stack,
            restart,
        ):
            print(f"Ready. Ctrl-C stops it. This link signs you in, once:\n\n  {stack.sign_in_link}\n", flush=True)
            while not restart.received:
                stack.serve(WATCH_SECONDS)
            say("Restarting. Running jobs go on.")
            stack.leave_jobs()
            stack.keep_folder()
        start_again(*([] if args.restarted else ["--restarted", f"--port={urlsplit(stack.url).port}"]))
    return 0
