"""An event loop on another thread, for tests whose clients block."""

import asyncio
import contextlib
import threading

import uvloop


def run_threadsafe(loop, coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, loop).result()


@contextlib.contextmanager
def background_loop():
    loop = uvloop.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextlib.contextmanager
def blocking(context, loop):
    entered = run_threadsafe(loop, context.__aenter__())
    try:
        yield entered
    finally:
        run_threadsafe(loop, context.__aexit__(None, None, None))
