"""Generated tables, and questions about them. Each answer is worked out in plain Python, and again by its cell."""

import csv
import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import date, timedelta
from fractions import Fraction
from random import Random
from statistics import mean, median
from typing import Any, NamedTuple

REGIONS = ("North", "South", "East", "West", "Central", "Coast", "Highlands", "Islands")
PRODUCTS = ("lamp", "chair", "desk", "shelf", "rug", "clock", "mirror", "stool", "vase", "kettle")
SEGMENTS = ("retail", "wholesale", "online", "government", "education", "healthcare")
LOAD = "import pandas as pd\norders = pd.read_csv('orders.csv')\norders.head(3)"


class Order(NamedTuple):
    order_id: int
    date: date
    customer_id: int
    region: str
    product: str
    quantity: int
    cents: int
    rating: int | None

    @property
    def price(self) -> Fraction:
        return Fraction(self.cents, 100)


@dataclass(frozen=True)
class Question:
    text: str
    answer: str | int | Fraction
    # The cell that shows the answer, once `LOAD` has run.
    cell: str
    files: dict[str, str]


def _orders(draw: Random) -> list[Order]:
    first_day = date(draw.randint(2019, 2024), 1, 1)
    return [
        Order(
            order_id=1000 + number,
            date=first_day + timedelta(draw.randrange(365)),
            customer_id=draw.randint(1, 60),
            region=draw.choice(REGIONS),
            product=draw.choice(PRODUCTS),
            quantity=draw.randint(1, 12),
            cents=draw.randint(300, 25_000),
            rating=draw.choice((1, 2, 3, 4, 5, None)),
        )
        for number in range(draw.randint(150, 400))
    ]


def _csv(header: str, rows: Iterable[Iterable[Any]]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([header.split(), *rows])
    return text.getvalue()


def _files(orders: Iterable[Order]) -> dict[str, str]:
    rows = ([*each[:6], f"{each.cents / 100:.2f}", each.rating] for each in orders)
    return {"orders.csv": _csv("order_id date customer_id region product quantity unit_price rating", rows)}


def _alone_at_the_top(totals: dict[str, Any]) -> str:
    """Empty for a tie, which has no one answer."""
    (best, most), (_, second) = Counter(totals).most_common(2)
    return best if most != second else ""


def count(draw: Random, orders: list[Order]) -> Question:
    region, least = draw.choice(orders).region, draw.randint(2, 7)
    return Question(
        f"How many orders from the region {region} have a quantity of at least {least}?",
        sum(each.region == region and each.quantity >= least for each in orders),
        f"len(orders[(orders.region == {region!r}) & (orders.quantity >= {least})])",
        _files(orders),
    )


def middle_price(draw: Random, orders: list[Order]) -> Question:
    product = draw.choice(orders).product
    return Question(
        f"What is the median unit price of the orders for the product {product}?",
        median(each.price for each in orders if each.product == product),
        f"orders[orders['product'] == {product!r}].unit_price.median()",
        _files(orders),
    )


def missing(draw: Random, orders: list[Order]) -> Question:
    region = draw.choice([each for each in orders if each.rating]).region
    return Question(
        f"What is the mean rating in the region {region}, among the orders that have a rating?",
        mean(Fraction(each.rating) for each in orders if each.region == region and each.rating),
        f"orders[orders.region == {region!r}].rating.mean()",
        _files(orders),
    )


def best_group(draw: Random, orders: list[Order]) -> Question:
    column, revenue = draw.choice(("region", "product")), defaultdict[str, int](int)
    for each in orders:
        revenue[getattr(each, column)] += each.quantity * each.cents
    return Question(
        f"Which {column} has the highest revenue, which is quantity times unit price?",
        _alone_at_the_top(revenue),
        f"(orders.quantity * orders.unit_price).groupby(orders[{column!r}]).sum().idxmax()",
        _files(orders),
    )


def month(draw: Random, orders: list[Order]) -> Question:
    day = draw.choice(orders).date
    return Question(
        f"What is the total quantity of the orders of {day:%B}?",
        sum(each.quantity for each in orders if each.date.month == day.month),
        f"orders[pd.to_datetime(orders.date).dt.month == {day.month}].quantity.sum()",
        _files(orders),
    )


def joined(draw: Random, orders: list[Order]) -> Question:
    segments = {customer: draw.choice(SEGMENTS) for customer in range(1, 61)}
    segment = segments[draw.choice(orders).customer_id]
    merged = "both = orders.merge(pd.read_csv('customers.csv'), on='customer_id')"
    return Question(
        f"What is the revenue, which is quantity times unit price, from the customers in the segment {segment}?",
        sum((each.quantity * each.price for each in orders if segments[each.customer_id] == segment), Fraction()),
        f"{merged}\n(both.quantity * both.unit_price)[both.segment == {segment!r}].sum()",
        _files(orders) | {"customers.csv": _csv("customer_id segment", draw.sample(list(segments.items()), 60))},
    )


def untidy(draw: Random, orders: list[Order]) -> Question:
    region = draw.choice(orders).region
    spellings: tuple[Callable[[str], str], ...] = (str, str, str.upper, str.lower, " {} ".format)
    written = [each._replace(region=draw.choice(spellings)(each.region)) for each in orders]
    written += draw.sample(written, draw.randint(15, 40))
    draw.shuffle(written)
    tidy = "tidy = orders.drop_duplicates('order_id')"
    return Question(
        f"Some orders are listed twice, and regions are typed untidily. What total quantity went to {region}?",
        sum(each.quantity for each in orders if each.region == region),
        f"{tidy}\ntidy[tidy.region.str.strip().str.title() == {region!r}].quantity.sum()",
        _files(written),
    )


KINDS = (count, middle_price, missing, best_group, month, joined, untidy)


def question_at(seed: int) -> Question:
    draw = Random(seed)
    kind = draw.choice(KINDS)
    while (question := kind(draw, _orders(draw))).answer == "":
        pass
    return question
