"""`heldout up`, `heldout restart` and `heldout worker`."""

import argparse
import contextlib
import importlib
import os
from urllib.parse import urlsplit

from console.cli.options import add_address, add_data_dir, add_offer
from console.services.folder import DataFolder, ServiceError
from heldout.cli.base import Commands


def register(commands: Commands) -> None:
    parser = commands.add_parser("up", help="run the database, broker, web server and a worker, until Ctrl-C")
    add_data_dir(parser)
    add_address(parser)
    add_offer(parser)
    parser.add_argument("--no-worker", action="store_true", help="leave the runs to `heldout worker` elsewhere")
    parser.add_argument("--restarted", action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(handler=up)

    parser = commands.add_parser("restart", help="restart `heldout up` on the code now installed, while its jobs go on")
    add_data_dir(parser)
    parser.set_defaults(handler=restart)

    parser = commands.add_parser("worker", help="run one more worker, here or on another host")
    add_data_dir(parser)
    add_offer(parser)
    parser.set_defaults(handler=worker)


def up(args: argparse.Namespace) -> int:
    from console.services.servers import WorkerOptions
    from console.services.stack import WATCH_SECONDS, RestartRequests, running_stack, start_again
    from console.services.supervision import say

    folder = DataFolder.locate(args.data_dir)
    offer = None if args.no_worker else WorkerOptions(args.price_per_hour, args.slots)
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


def restart(args: argparse.Namespace) -> int:
    from console.services import stack
    from console.services.database import load_django

    folder = DataFolder.locate(args.data_dir)
    try:
        load_django(folder)
        for module in ("console.urls", "workers.worker"):
            importlib.import_module(module)
    except (ImportError, SyntaxError) as error:
        raise ServiceError(f"The installed code does not load ({error}), so the console was left running.") from None
    stack.restart(folder)
    print("The console has restarted, and is ready.")
    return 0


def worker(args: argparse.Namespace) -> int:
    from console.services.database import connect, load_django
    from console.services.servers import WorkerOptions, claim_worker_name

    folder = DataFolder.locate(args.data_dir)
    if not folder.secret_key():
        raise ServiceError(
            f"No console has its data in {folder.path}; name its folder with --data-dir, "
            "or on another host set DATABASE_URL, REDIS_URL and HELDOUT_SECRET_KEY."
        )
    folder.prepare()
    load_django(folder)
    connect()
    from console.services.storage import check_storage

    check_storage()
    name, lock = claim_worker_name(folder)
    print(f"Starting worker {name}. Ctrl-C stops it and its jobs.", flush=True)
    # This process becomes the worker, and holds the name for as long as it lives.
    os.set_inheritable(lock.fileno(), True)
    command = WorkerOptions(args.price_per_hour, args.slots).command(name)
    os.execv(command[0], command)
