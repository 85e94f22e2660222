"""The models that can be asked for: the tasks, which come and go, and the bare backbone."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from megatron_ptune.config.specs.prompt import Prompt
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.formats.storage.stored_schema import BackboneRecord
from megatron_ptune.inference.engine.requests import RequestBuilder
from megatron_ptune.inference.loading.model_plan import ModelPlan
from megatron_ptune.model.layers.sentence_layers import read_dense_layers
from megatron_ptune.server.api_errors import ApiError, refusal
from megatron_ptune.server.engine_loop import AddTask, Command, RetireTask
from megatron_ptune.server.fingerprints import system_fingerprint
from megatron_ptune.server.plan import ServedTask, backbone_name, backbone_task
from megatron_ptune.utils.errors import UserError, suggest
from megatron_ptune.utils.logs import get_logger

logger = get_logger(__name__)


@dataclass(frozen=True)
class Model:
    """What a client can name as `model`: a task, or the bare backbone."""

    name: str
    builder: RequestBuilder
    """The builder of its task's requests, or for the backbone of plain prompts."""
    fingerprint: str
    bare: RequestBuilder | None = None
    """The backbone's task without a prompt: its chat, or BERT's embeddings."""
    is_backbone: bool = False
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def for_rows(self) -> RequestBuilder | None:
        return self.bare if self.is_backbone else self.builder

    @property
    def cuts_inputs(self) -> bool:
        """Whether long inputs are cut, as by a task, or by a sentence encoder's folder."""
        if not self.is_backbone:
            return True
        return self.bare is not None and bool(self.bare.encoder.task.options.get("pooling"))


class Catalog:
    """The models that are served, by name.

    One thread both updates it and builds requests, so no request names a task that has gone.
    """

    def __init__(
        self,
        plan: ModelPlan,
        loaded: BackboneRecord,
        send: Callable[[Command], None],
        overrides: Sequence[str] = (),
    ) -> None:
        self._plan, self._send = plan, send
        self._weights = f"{loaded.fingerprint} {plan.kernels.weight_format}"
        self._versions = count(1)
        self._tasks: Mapping[str, ServedTask] = {}
        self._why_no_rows: str | None = None
        """Why the bare backbone gives no chats or embeddings, though it should."""
        plain = RequestBuilder(plan.plain, {}, plan.backbone, plan.tokenizer)
        name, bare = backbone_name(plan), self._backbone_builder(overrides)
        fingerprint = self._announced(name, (bare or plain).encoder.task, None)
        self._backbone = Model(name, plain, fingerprint, bare, is_backbone=True)
        self.models = {self._backbone.name: self._backbone}
        """All models. The mapping is replaced whole, so any thread may read it."""

    def find(self, name: str) -> Model:
        models = self.models
        if name not in models:
            problem = f"There is no model {name[:200]!r}. {suggest(name[:200], models)}"
            raise ApiError(404, problem, "model", "model_not_found")
        return models[name]

    def find_for_rows(self, name: str) -> Model:
        """Returns the model for a chat or for embeddings."""
        model = self.find(name)
        if model.is_backbone and self._why_no_rows is not None:
            raise refusal("model", self._why_no_rows)
        return model

    def check(self, task: ServedTask) -> None:
        """Raise UserError if `update` could not take the task."""
        self._builder(task.spec)

    def update(self, tasks: Mapping[str, ServedTask]) -> None:
        """Serve these tasks. Accepted requests end with the prompt that they began with."""
        earlier = self.models
        kept = {name for name, task in tasks.items() if self._tasks.get(name) is task}
        models = {x: earlier[x] if x in kept else self._model(x, tasks[x]) for x in tasks}
        self.models = models | {self._backbone.name: self._backbone}
        for name in self._tasks.keys() - kept:
            self._send(RetireTask(earlier[name].builder.encoder.task.name))
        self._tasks = tasks

    def _model(self, name: str, task: ServedTask) -> Model:
        return Model(name, self._add(task), self._announced(name, task.spec, task.prompt))

    def _announced(self, name: str, spec: TaskSpec, prompt: Prompt | None) -> str:
        """Returns a model's fingerprint, and logs it, so that a reply can be traced to its day."""
        fingerprint = system_fingerprint(self._weights, spec, prompt)
        logger.info(f"{name} is {fingerprint}")
        return fingerprint

    def _add(self, task: ServedTask) -> RequestBuilder:
        """Send a task to the engine under a new name, since it may hold an earlier version."""
        spec = replace(task.spec, name=f"{task.spec.name}@{next(self._versions)}")
        builder = self._builder(spec)
        self._send(AddTask(spec, task.prompt))
        return builder

    def _builder(self, spec: TaskSpec) -> RequestBuilder:
        backbone = self._plan.backbone
        if spec.options.get("dense"):  # the engine reads them within a step, which must not fail
            read_dense_layers(backbone.folder, backbone.architecture.hidden_size)
        return RequestBuilder(spec, {}, backbone, self._plan.tokenizer)

    def _backbone_builder(self, overrides: Sequence[str]) -> RequestBuilder | None:
        try:
            task = backbone_task(self._plan, overrides)
            return None if task is None else self._add(task)
        except UserError as error:
            generates = self._plan.backbone.architecture.generates
            lack = "takes no chats" if generates else "gives no embeddings"
            logger.warning(f"The bare backbone {lack}. {error}")
            folder = self._plan.backbone.folder  # clients are not told a folder's path
            cause = str(error).replace(folder.name, folder.short_name)
            self._why_no_rows = f"the bare backbone {lack}. {cause}"
            return None
