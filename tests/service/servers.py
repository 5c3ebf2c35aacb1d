"""Runs the service for tests: in a thread of this process, or as the real command."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace

import openai

from otro_protocol.http.server import listen
from otro_service.inference.pipeline import Pipeline
from otro_service.local.unattested import serving_both_halves


def client_for(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="anything", max_retries=0)


def user(content):
    return [{"role": "user", "content": content}]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


@contextmanager
def in_thread(context):
    """Holds an asynchronous context manager open on an event loop of its own."""
    entered, leave = Future(), Future()

    async def hold():
        try:
            async with context as value:
                entered.set_result(value)
                await asyncio.wrap_future(leave)
        except Exception as error:
            entered.set_exception(error)

    thread = threading.Thread(target=asyncio.run, args=[hold()])
    thread.start()
    try:
        yield entered.result()
    finally:
        leave.set_result(None)
        thread.join()


@contextmanager
def service(model, tokenizer, engine):
    listener = listen()
    # So that a client which stops reading fills the buffers soon.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8192)
    with (
        closing(Pipeline(model, tokenizer, engine)) as pipeline,
        in_thread(serving_both_halves(pipeline, listener)) as url,
        client_for(url) as client,
    ):
        yield SimpleNamespace(url=url, client=client, engine=engine, pipeline=pipeline)


@contextmanager
def command(arguments, log, **options):
    """Starts a command that serves, on a free port, and waits until it says where."""
    with log.open("w") as output:
        process = subprocess.Popen(
            [*arguments, "--port", "0"],
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            **options,
        )
    try:
        wait_until(lambda: "Ctrl-C" in log.read_text() or process.poll() is not None, 500)
        address = re.search(r"at (https?://127\.0\.0\.\d:\d+)/v1", log.read_text())
        assert address, log.read_text()
        with client_for(address[1]) as client:
            yield SimpleNamespace(url=address[1], client=client, process=process, log=log)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0, log.read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
