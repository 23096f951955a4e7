"""What happened in one episode, with the logs of all processes. It is shown if that goes wrong."""

import asyncio
import os
import time


class Journal:
    def __init__(self, verbose):
        self._verbose = verbose
        self._start = time.monotonic()
        self._lines = []

    def note(self, who, text):
        self._lines.append(f"{time.monotonic() - self._start:8.2f} {who:9} {text}")
        if self._verbose:
            self.show()

    def follow(self, who, pipe):
        loop = asyncio.get_running_loop()

        def copy():
            text = os.read(pipe, 1 << 16).decode(errors="replace")
            for line in text.splitlines():
                self.note(who, f"| {line}")
            if not text:
                loop.remove_reader(pipe)
                os.close(pipe)

        loop.add_reader(pipe, copy)

    def show(self):
        for line in self._lines:
            print(line, flush=True)
        self.forget()

    def forget(self):
        self._lines.clear()
