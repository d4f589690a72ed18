import argparse
import os

from console.cli.options import Commands, add_data_dir, add_offer
from console.services.errors import ServiceError
from console.services.folder import DataFolder


def register(commands: Commands) -> None:
    parser = commands.add_parser("worker", help="run one more worker, here or on another host")
    add_data_dir(parser)
    add_offer(parser)
    parser.set_defaults(handler=worker)


def worker(args: argparse.Namespace) -> int:
    from console.services.database import connect, load_django
    from console.services.worker import Offer, take_extra_seat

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
    name, lock = take_extra_seat(folder)
    print(f"Starting worker {name}. Ctrl-C stops it and its jobs.", flush=True)
    # This process becomes the worker, and holds the name for as long as it lives.
    os.set_inheritable(lock.fileno(), True)
    command = Offer(args.price_per_hour, args.slots).command(name)
    os.execv(command[0], command)
