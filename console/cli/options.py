"""Options that several commands share."""

import argparse
from decimal import Decimal, InvalidOperation

MAX_PRICE = 100_000
MAX_SLOTS = 1024
DEFAULT_PORT = 8000


def add_data_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data-dir", metavar="D", help="default: $HELDOUT_DATA_DIR, else ~/.heldout")


def add_address(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=_port, default=DEFAULT_PORT, help=f"0 takes any (default: {DEFAULT_PORT})")


def add_offer(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--price-per-hour",
        metavar="P",
        type=_price,
        default="0.10",
        help="US dollars for each slot; a run pays for one, or for those that its GPUs make up (default: %(default)s)",
    )
    parser.add_argument("--slots", metavar="N", type=_slots, help="runs at once (default: one for each GPU, else 1)")


def count(text: str) -> int:
    return _whole_number(text, 1, 1_000_000)


def days(text: str) -> int:
    return _whole_number(text, 0, 36_500)


def _price(text: str) -> Decimal:
    try:
        price = Decimal(text)
        if 0 <= price <= MAX_PRICE and price == round(price, 6):
            return price
    except InvalidOperation:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a price from 0 to {MAX_PRICE} with at most six decimals")


def _port(text: str) -> int:
    return _whole_number(text, 0, 65535)


def _slots(text: str) -> int:
    return _whole_number(text, 1, MAX_SLOTS)


def _whole_number(text: str, lowest: int, highest: int) -> int:
    if not (text.isdecimal() and lowest <= int(text) <= highest):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {lowest} to {highest}")
    return int(text)
