"""Serves trials until the job closes the socket on the standard input. Each trial arrives as a socket of its own."""

import asyncio
import signal
import socket
import warnings
from contextlib import closing, suppress
from importlib import import_module

from environments.harbor.host.messages import Ended, Settings, decode, encode
from environments.harbor.host.session import Session
from environments.harbor.host.trial import run_trial

MAX_MESSAGE_BYTES = 64 * 1024 * 1024


async def serve_trial(descriptor: int, settings: Settings) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=socket.socket(fileno=descriptor), limit=MAX_MESSAGE_BYTES)
    with closing(writer):
        session = Session(settings, decode(await reader.readline()), writer)
        trial = asyncio.create_task(run_trial(session))
        listening = asyncio.create_task(session.listen(reader))
        with suppress(asyncio.CancelledError):
            await asyncio.wait([trial, listening], return_when=asyncio.FIRST_COMPLETED)
        session.is_cancelled = trial.cancel()
        # A second cancellation would stop Harbor from waiting for the sandbox to go.
        while not trial.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([trial])
        listening.cancel()
        await session.close()
        if trial.cancelled():
            ended = Ended(failure="The rollout was interrupted.")
        elif error := trial.exception():
            ended = Ended(failure=f"Harbor could not run the task: {error}")
        else:
            ended = trial.result()
        writer.write(encode(ended))
        with suppress(OSError):
            await writer.drain()


async def main() -> None:
    control = socket.socket(fileno=0)
    settings = decode(control.makefile("rb", buffering=0).readline())
    trials: set[asyncio.Task[None]] = set()

    def cancel() -> None:
        for trial in trials:
            trial.cancel()

    # A stop signals every process of the job, and a command that it had ended would look like a finished one.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, cancel)
    import_module(f"{__package__}.{'docker' if settings.sandbox == 'docker' else 'cloud'}")
    control.sendall(b".")
    while descriptors := (await asyncio.to_thread(socket.recv_fds, control, 1, 1))[1]:
        trials.add(trial := asyncio.create_task(serve_trial(descriptors[0], settings)))
        trial.add_done_callback(trials.discard)
    cancel()
    await asyncio.gather(*trials, return_exceptions=True)


warnings.simplefilter("ignore")
asyncio.run(main())
