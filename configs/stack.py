"""The whole stack on loopback, without Docker: PostgreSQL, Redis, Chroma, a server and two workers.

    python configs/stack.py [--app FILE] [--port 8000] [--workers 2] [--folder .waypost/stack]

Ctrl-C stops it. Runs and memories stay in the folder for the next start.
"""

import argparse
import fcntl
import os
import secrets
import shlex
import signal
import subprocess
import sys
import threading
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import services

START_SECONDS = 300
STOP_SECONDS = 60


class Stack:
    def __init__(self, folder: Path, closing: ExitStack) -> None:
        self.stopping = threading.Event()
        self.variables: dict[str, str] = {}
        self._folder, self._closing = folder, closing
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, *command: object) -> None:
        with (self._folder / f"{name}.log").open("wb") as log:
            # In a session of its own, so that Ctrl-C reaches this process alone, which stops them in order.
            process = self._running[name] = subprocess.Popen(
                [str(word) for word in command],
                env=os.environ | self.variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._closing.callback(_stop, process)

    def wait_for(self, port: int, path: str) -> None:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(START_SECONDS * 5):
            self.watch()
            with suppress(OSError), direct.open(f"http://127.0.0.1:{port}{path}", timeout=5):
                return
        raise SystemExit(f"Nothing answers on port {port}. See the logs in {self._folder}.")

    def watch(self) -> None:
        """Wait a moment, and exit if asked to or if a part has ended."""
        if self.stopping.wait(0.2):
            raise SystemExit(0)
        for name, process in self._running.items():
            if process.poll() is not None:
                said = (self._folder / f"{name}.log").read_text(errors="replace")[-2000:]
                raise SystemExit(f"{name} ended with status {process.returncode}:\n{said}")


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--app", help="your code; by default WAYPOST_APP, or a scripted sample")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--folder", type=Path, default=Path(".waypost/stack"))
    given = parser.parse_args()
    app = given.app or os.environ.get("WAYPOST_APP") or str(Path(__file__).with_name("sample_app.py"))
    folder = given.folder.absolute()
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)

    with ExitStack() as closing:
        try:
            fcntl.flock(closing.enter_context((folder / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SystemExit(f"A stack is running in {folder}. Stop it, or give another --folder.") from None
        stack = Stack(folder, closing)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: stack.stopping.set())
        for server in (postgres := services.Postgres(folder, durable=True), redis := services.Redis(folder)):
            closing.callback(server.stop)
            server.start()
        chroma, port = services.free_port(), given.port or services.free_port()
        program = Path(sys.executable).with_name("chroma")
        stack.start("chroma", program, "run", "--path", folder / "chroma", "--host", "127.0.0.1", "--port", chroma)
        stack.wait_for(chroma, "/api/v2/heartbeat")

        stack.variables = {
            "WAYPOST_APP": os.path.abspath(app) if app.endswith(".py") else app,
            "WAYPOST_DB": postgres.url,
            "WAYPOST_REDIS": redis.url,
            "WAYPOST_MEMORY__CHROMA_URL": f"http://127.0.0.1:{chroma}",
            "WAYPOST_TOKEN": os.environ.get("WAYPOST_TOKEN") or secrets.token_urlsafe(24),
        }
        (exports := folder / "env").touch(mode=0o600)
        exports.write_text("".join(f"export {k}={shlex.quote(v)}\n" for k, v in stack.variables.items()))
        waypost, probes = (
            (sys.executable, "-m", "waypost"),
            [services.free_port() for _ in range(given.workers)],
        )
        stack.start("server", *waypost, "serve", "--no-worker", "--host", "127.0.0.1", "--port", port)
        for count, probe in enumerate(probes, 1):
            stack.start(f"worker-{count}", *waypost, "worker", "--port", probe)
        for each in (*probes, port):
            stack.wait_for(each, "/health/ready")
        print(
            f"Waypost is serving at http://127.0.0.1:{port}, with {given.workers} workers.",
            f"Admin token: {stack.variables['WAYPOST_TOKEN']}",
            f"For the command line: . {shlex.quote(str(exports))}",
            f"Logs are in {folder}. Ctrl-C stops everything.",
            sep="\n",
            flush=True,
        )
        while True:
            stack.watch()


if __name__ == "__main__":
    main()
