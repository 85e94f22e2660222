"""A step's groups of answers: sampled from the tasks as they are now, and given their rewards."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from megatron_ptune.config.inference import InferenceConfig
from megatron_ptune.config.specs.engine_limits import EngineLimits
from megatron_ptune.config.specs.task_spec import TaskSpec
from megatron_ptune.data.row_storage import Example
from megatron_ptune.data.rows import Row
from megatron_ptune.inference.engine.requests import Request, RequestBuilder
from megatron_ptune.inference.evaluation.scoring import as_answers
from megatron_ptune.inference.predict.predictor import Predictor, answer_in_order
from megatron_ptune.model.prompts.parts import Parts
from megatron_ptune.tasks.objectives.reward import SAMPLING_BOUNDS
from megatron_ptune.training.groups import Group
from megatron_ptune.training.live_predictor import LivePredictor
from megatron_ptune.training.plan.run_plan import RunPlan
from megatron_ptune.utils.logs import get_logger
from megatron_ptune.utils.seeds import derive_seed

logger = get_logger(__name__)

_IDLE_STEPS = 5
_MAX_SEQUENCES = 256  # each has a row of logits


class Rollouts:
    """Samples for the tasks that learn from a reward. Every rank makes the same calls."""

    def __init__(self, plan: RunPlan, live: LivePredictor) -> None:
        self._live, self._rewards, self._seed = live, plan.rewards, plan.prompts.seed
        self._tasks = [_sampling(x) for x in plan.prompts.tasks.values() if x.name in plan.rewards]
        self._builders = {
            x.name: RequestBuilder(x, {}, plan.backbone, plan.tokenizer) for x in self._tasks
        }
        self._idle_steps = 0
        options = next(iter(plan.prompts.tasks.values())).decoding
        self._limits = EngineLimits.of(options)
        if not options.changed("max_batch_size"):
            self._limits = replace(self._limits, max_sequences=_MAX_SEQUENCES)

    def rows(self, examples: Sequence[Example], prompts: Parts, step: int) -> list[Row]:
        """Returns a step's rows, with their groups. These depend on the seed and step alone."""
        rows = [example.row for example in examples]
        requests = {
            number: self._request(example, derive_seed(self._seed, "answers", step, number))
            for number, example in enumerate(examples)
            if example.row.task in self._builders
        }
        if not requests:
            return rows
        with self._live.with_prompts(self._tasks, prompts) as predictor:
            groups = dict(zip(requests, self._sample(predictor, [*requests.values()]), strict=True))
        answers = [
            answer
            for n, group in groups.items()
            for answer in as_answers(examples[n], self._builders[rows[n].task], group.answers)
        ]
        rewards = iter(self._rewards.of(answers, self._live.model.world.everyone))
        for number, group in groups.items():
            given = requests[number].input
            rows[number] = Row(
                task=rows[number].task,
                origin=rows[number].origin,
                encoder_ids=given.encoder_ids,
                decoder_ids=given.decoder_ids,
                answer_start=len(given.decoder_ids),
                continuations=group.continuations(list(islice(rewards, len(group.answers)))),
            )
        self._warn_if_idle([rows[number] for number in requests])
        return rows

    def _warn_if_idle(self, rows: list[Row]) -> None:
        rewards = {continuation.reward for row in rows for continuation in row.continuations}
        self._idle_steps = self._idle_steps + 1 if len(rewards) == 1 else 0
        if self._idle_steps == _IDLE_STEPS:
            logger.warning(
                f"For {_IDLE_STEPS} steps, all answers have had the same reward, and so teach "
                "nothing. Unless they are right, give partial credit, set a grammar or choices, or "
                "start --from a supervised run."
            )

    def _request(self, example: Example, seed: int) -> Request:
        request = self._builders[example.row.task].for_row(example.record)
        return replace(request, params=replace(request.params, seed=seed))

    def _sample(self, predictor: Predictor, requests: list[Request]) -> list[Group]:
        """Returns each request's group. One replica samples it, and reads its input once."""
        replicas = predictor.world.data
        own = replicas.dealt(requests)
        sizes = [self._builders[x.task or ""].task.options["answers_per_row"] for x in own]
        asked = [[x] if x.input.choices else x.samples(n) for x, n in zip(own, sizes, strict=True)]
        engine = predictor.new_engine(self._limits)
        answers = iter(list(answer_in_order(engine, (x for group in asked for x in group))))
        groups = []
        for request, size in zip(own, sizes, strict=True):
            if request.input.choices:
                groups.append(Group.of_choices(request, next(answers), size))
            else:
                groups.append(Group.of_samples(list(islice(answers, size))))
        return replicas.gather_dealt(groups)


def _sampling(task: TaskSpec) -> TaskSpec:
    """Returns the task as it samples from its own distribution, which the gradient is of."""
    bounds = task.decoding.model_dump(include=SAMPLING_BOUNDS)
    return replace(task, decoding=InferenceConfig(greedy=False, **bounds))
