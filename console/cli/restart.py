import argparse
import importlib

from console.cli.options import Commands, add_data_dir
from console.services.errors import ServiceError
from console.services.folder import DataFolder


def register(commands: Commands) -> None:
    parser = commands.add_parser("restart", help="restart `heldout up` on the code now installed, while its jobs go on")
    add_data_dir(parser)
    parser.set_defaults(handler=restart)


def restart(args: argparse.Namespace) -> int:
    from console.services import restarts
    from console.services.database import load_django

    folder = DataFolder.locate(args.data_dir)
    try:
        load_django(folder)
        for module in ("console.urls", "workers.worker"):
            importlib.import_module(module)
    except (ImportError, SyntaxError) as error:
        raise ServiceError(f"The installed code does not load ({error}), so the console was left running.") from None
    restarts.restart(folder)
    print("The console has restarted, and is ready.")
    return 0
