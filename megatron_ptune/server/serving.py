"""A server's life on one rank: load, serve until a signal or a failure, and stop."""

import gc
import ipaddress
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.config.specs.server_settings import ServerSettings
from megatron_ptune.formats.storage.stored_schema import BackboneRecord
from megatron_ptune.inference.engine.cache_size import bytes_per_token
from megatron_ptune.inference.engine.model_runner import ModelRunner
from megatron_ptune.inference.loading.model_loading import load_predictor
from megatron_ptune.inference.loading.model_plan import ModelPlan, open_beside
from megatron_ptune.inference.predict.predictor import Predictor
from megatron_ptune.inference.predict.router import RequestRouter
from megatron_ptune.kernels.cpu_memory import limit_matmul_caches
from megatron_ptune.parallel.signals import handling_stop_signals
from megatron_ptune.parallel.turns import api_lock
from megatron_ptune.parallel.watchdog import Watch, watchdog
from megatron_ptune.server.engine_loop import EngineLoop, State
from megatron_ptune.server.front_end import FrontEnd
from megatron_ptune.server.plan import ServedTask, served_tasks
from megatron_ptune.server.prompt_folder import Tasks
from megatron_ptune.utils.errors import UserError, counted
from megatron_ptune.utils.logs import get_logger, is_first_rank

logger = get_logger(__name__)

_BACKLOG = 2048


@api_lock()
def serve(base: ModelPlan, settings: ServerSettings) -> None:
    """Serve until a signal or a failure. All ranks call it together.

    Only the leader listens and reads the archives, and it tells the other ranks all.
    """
    limit_matmul_caches()
    with ExitStack() as stack:
        plans, listener = [], None
        if is_first_rank():  # first, since the weights may take minutes
            listener = stack.enter_context(_listener(settings))
            others = [open_beside(base, x, settings.overrides) for x in settings.archives[1:]]
            plans = [base, *others] if settings.archives else []
        predictor, loaded = load_predictor(replace(base, tasks={}))
        watch = stack.enter_context(watchdog().watching(base.placement.timeout_seconds))
        limits = RequestRouter({}, base.plain, base.backbone, base.tokenizer, {}).limits
        _preallocate_cache(predictor, base, limits)
        loop = EngineLoop(predictor, limits)
        stack.enter_context(handling_stop_signals(lambda _: loop.send(State.DRAINING)))
        if listener is None:
            while loop.state != State.STOPPED:
                loop.turn()
            return

        def read(path: Path) -> Tasks:
            return served_tasks(open_beside(base, path, settings.overrides), base, loaded)

        with watchdog().timeout_suspended():
            fixed = _fixed_tasks(plans, base, loaded)
            front = FrontEnd(base, loaded, settings, loop)
            front.catalog.update(fixed)
            if settings.prompt_dir is not None:
                front.watch(settings.prompt_dir, read, fixed)
        _lead(loop, front, listener, watch)


def _lead(loop: EngineLoop, front: FrontEnd, listener: socket.socket, watch: Watch) -> None:
    watch.on_failure = lambda _: front.fail()
    try:
        loop.turn()  # the ranks take their prompts
        # Collections then skip torch's objects. A body of small lists parses in 0.1 s, not 0.7.
        gc.freeze()
        front.listen(listener)
        host, port, *_ = listener.getsockname()
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        logger.info(f"serving {counted(len(front.catalog.models), 'model')} at http://{address}/v1")
        while loop.state != State.STOPPED:
            front.after_turn(loop.turn())
    finally:
        front.close(has_failed=loop.state != State.STOPPED)


def _listener(settings: ServerSettings) -> socket.socket:
    """Returns the listening socket. A client that comes while the weights load waits there."""
    address = settings.host, settings.port
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise UserError(
            f"Cannot listen on {settings.host}, port {settings.port}: {error.strerror}. Give "
            "another --host or --port."
        ) from None
    # Accepted sockets inherit it. Without it, a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if settings.api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        logger.warning(f"Anyone who reaches {settings.host} can use this server. Set --api-key.")
    return listener


def _preallocate_cache(predictor: Predictor, base: ModelPlan, limits: EngineLimits) -> None:
    """Take the KV cache's memory: by default what a full batch of the longest inputs needs."""
    if not isinstance(predictor.runner, ModelRunner):
        return
    architecture = base.backbone.architecture
    longest = max(architecture.max_positions, base.plain.row_format.max_seq_length)
    longest *= 2 if architecture.has_encoder else 1
    most_tokens = base.kernels.kv_cache_tokens or limits.max_sequences * longest
    predictor.runner.preallocate(most_tokens, limits.max_sequences, longest)
    tokens = predictor.runner.manager.cache.size
    megabytes = tokens * bytes_per_token(predictor.model.stage) / 1e6
    logger.info(f"KV cache: {tokens:,} tokens, {megabytes:,.0f} MB on this rank")


def _fixed_tasks(plans: Sequence[ModelPlan], base: ModelPlan, loaded: BackboneRecord) -> Tasks:
    tasks, homes = dict[str, ServedTask](), dict[str, Path | None]()
    for plan in plans:
        try:
            tasks |= served_tasks(plan, base, loaded)
        except UserError as error:
            raise UserError(f"{plan.path}: {error}") from None
        for name in plan.tasks:
            if name in homes:
                raise UserError(
                    f"Both {homes[name]} and {plan.path} have the task {name!r}. Give one another "
                    "name with `ptune prompts rename`."
                )
            homes[name] = plan.path
    return tasks
