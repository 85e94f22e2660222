"""The leader's part of a server: HTTP on one thread, and the prompt folder on another."""

import socket
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import uvicorn

from megatron_ptune.config.specs.server_settings import ServerSettings
from megatron_ptune.formats.storage.stored_schema import BackboneRecord
from megatron_ptune.inference.engine.grammars import check_grammars_apart
from megatron_ptune.inference.engine.step_output import StepOutput
from megatron_ptune.inference.loading.model_plan import ModelPlan
from megatron_ptune.server.broker import Broker
from megatron_ptune.server.catalog import Catalog
from megatron_ptune.server.connections import TimeoutConnection
from megatron_ptune.server.engine_loop import EngineLoop, State
from megatron_ptune.server.prometheus import Metrics
from megatron_ptune.server.prompt_folder import PromptFolder, Tasks
from megatron_ptune.server.routes import build_app
from megatron_ptune.server.token_logprobs import TokenSpeller
from megatron_ptune.utils.errors import PtuneError, counted
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)

_POLL_SECONDS = 1
_KEEP_ALIVE_SECONDS = 75  # longer than a load balancer's 60, so that it closes first
_SECONDS_TO_CLOSE = 2
_SECONDS_TO_TELL = 1  # for /health to be asked, after a failure
_STOPPING = "The server is shutting down."


class FrontEnd:
    """The HTTP server and the watcher of the prompt folder, with their threads."""

    def __init__(
        self, plan: ModelPlan, loaded: BackboneRecord, settings: ServerSettings, loop: EngineLoop
    ) -> None:
        self._settings, self._loop = settings, loop
        self.catalog = Catalog(plan, loaded, loop.send, settings.overrides)
        metrics = Metrics(loop, lambda: len(self.catalog.models))
        self._broker = Broker(
            loop.send, loop.engine.limits.max_sequences + settings.max_queue, metrics
        )
        app = build_app(settings, self.catalog, self._broker, metrics, TokenSpeller(plan.tokenizer))
        if plan.backbone.architecture.generates:
            self._broker.preparer.submit(check_grammars_apart, plan.tokenizer)
        config = uvicorn.Config(
            app,
            http=TimeoutConnection,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SECONDS_TO_CLOSE,
        )
        self._server = uvicorn.Server(config)
        self._threads: list[threading.Thread] = []
        self._is_closed = threading.Event()
        self._deadline: float | None = None

    def watch(self, folder: Path, read: Callable[[Path], Tasks], fixed: Tasks) -> None:
        """Serve a folder's archives: those there now at once, and later ones as they come."""
        preparer = self._broker.preparer

        def read_usable(path: Path) -> Tasks:
            tasks = read(path)
            for task in tasks.values():
                preparer.submit(self.catalog.check, task).result()
            return tasks

        def poll() -> None:
            if prompts.poll():
                preparer.submit(self.catalog.update, prompts.tasks).result()

        def keep_polling() -> None:
            while not self._is_closed.wait(_POLL_SECONDS):
                poll()

        prompts = PromptFolder(folder, read_usable, fixed)
        poll()
        self._start("--prompt-dir", keep_polling)

    def listen(self, listener: socket.socket) -> None:
        self._start("HTTP", lambda: self._server.run([listener]))

    def after_turn(self, outputs: Sequence[StepOutput]) -> None:
        self._broker.deliver(outputs)
        for thread in self._threads:
            if not thread.is_alive():
                raise PtuneError(f"The server's thread for {thread.name} has failed.")
        if self._loop.state == State.DRAINING:
            self._drain()

    def fail(self) -> None:
        """Fail all requests, from any thread. /health is public, so only the log has the cause."""
        self._broker.fail_all("The engine or one of its ranks has failed.")

    def close(self, *, has_failed: bool) -> None:
        if has_failed:
            self.fail()
            time.sleep(_SECONDS_TO_TELL)
        else:
            self._broker.fail_all(_STOPPING)
        self._is_closed.set()
        self._server.should_exit = True
        for thread in self._threads:
            thread.join(2 * _SECONDS_TO_CLOSE)

    def _drain(self) -> None:
        if self._deadline is None:
            self._deadline = time.monotonic() + self._settings.drain_seconds
            self._broker.refusal = _STOPPING
            logger.info(f"stopping, with {counted(self._broker.accepted, 'answer')} to finish")
        if not self._broker.accepted or time.monotonic() > self._deadline:
            self._loop.send(State.STOPPED)

    def _start(self, name: str, work: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=work, name=name, daemon=True))
        self._threads[-1].start()
