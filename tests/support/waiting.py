import time


def wait_until(condition, timeout=120, what=None):
    """The first true value of `condition()`. `what` may be a function, to describe the state at the time-out."""
    deadline = time.monotonic() + timeout
    pause = 0.02
    while not (value := _check(condition)):
        if time.monotonic() > deadline:
            described = what() if callable(what) else what or "a condition"
            raise AssertionError(f"Waited {timeout} seconds for {described}")
        time.sleep(pause)
        pause = min(0.3, pause * 1.5)
    return value


def _check(condition):
    try:
        return condition()
    except FileNotFoundError:
        # `glob` raises this when another process removes a folder under it.
        return None
