"""Right answers for the families whose entries hold none."""

import json
from collections.abc import Callable, Iterator
from typing import Any

SIDE = 6
RED_CAR_OUT = 0b11 << (3 * SIDE - 2)
LEFT_EDGE, TOP_EDGE = sum(1 << SIDE * row for row in range(SIDE)), 2**SIDE - 1

# Each vehicle's cells as bits, the red car's first.
Board = tuple[int, ...]


def _rush_hour(entry: dict[str, Any]) -> str:
    """A breadth-first search. The board is read from the question, because that renames the vehicles."""
    cells = "".join(entry["question"].rpartition("Board:")[2].split())
    masks = {name: sum(1 << place for place, cell in enumerate(cells) if cell == name) for name in set(cells) - {"."}}
    walls, names = masks.pop("x", 0), sorted(masks)
    boards = [tuple(masks[name] for name in names)]
    moves = {boards[0]: ""}
    for board in boards:
        if board[0] == RED_CAR_OUT:
            return moves[board].strip()
        for vehicle, sign, after in _slides(board, walls):
            if after not in moves:
                moves[after] = f"{moves[board]} {names[vehicle]}{sign}1"
                boards.append(after)
    return ""


def _slides(board: Board, walls: int) -> Iterator[tuple[int, str, Board]]:
    taken = sum(board) | walls
    for vehicle, mask in enumerate(board):
        stride, edge = (1, LEFT_EDGE) if mask & mask >> 1 else (SIDE, TOP_EDGE)
        for sign, blocked, moved in (("-", edge, mask >> stride), ("+", edge << stride * (SIDE - 1), mask << stride)):
            if not (mask & blocked or moved & (taken ^ mask)):
                yield vehicle, sign, (*board[:vehicle], moved, *board[vehicle + 1 :])


def _boxnet(entry: dict[str, Any]) -> str:
    """One box at a time, since the scorer does not count steps."""
    squares = entry["metadata"]["initial_state"]
    things = [(name, [float(part) for part in square.split("_")]) for square in squares for name in squares[square]]
    boxes, targets = (sorted(each for each in things if each[0].startswith(kind)) for kind in ("box", "target"))
    plan = []
    for (box, here), (target, there) in zip(boxes, targets, strict=True):
        while here != there:
            agent, axis = f"Agent{here}", int(here[0] == there[0])
            here[axis] += 1 if here[axis] < there[axis] else -1
            plan.append({agent: f"move({box}, square{here})"})
        plan.append({f"Agent{here}": f"move({box}, {target})"})
    return json.dumps(plan)


SOLVERS: dict[str, Callable[[dict[str, Any]], str]] = {"boxnet": _boxnet, "rush_hour": _rush_hour}
