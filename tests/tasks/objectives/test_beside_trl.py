"""The losses and gradients of DPO, KTO and GRPO equal those of TRL's trainers."""

from dataclasses import replace

import datasets
import peft
import pytest
import torch
import transformers
import trl

from megatron_ptune.parallel.world import join_world
from megatron_ptune.training.build import build_train_step
from megatron_ptune.training.live_predictor import LivePredictor
from megatron_ptune.training.rollouts import Rollouts
from megatron_ptune.training.target_setup import prepare_targets
from tests.support.feedback import feedback_config
from tests.support.models import load_reference
from tests.support.oracles import TOLERANCE
from tests.support.runs import LORA, gradients_of, make_plan, relative_error

MODULES = {"query": "q", "key": "k", "value": "v", "output": "o"}
ROWS = 4


class Beside:
    """Our step after a few updates, and PEFT's model with the same adapter."""

    def __init__(self, backbone, folder, kind, **keys):
        changes = LORA | {"model.micro_batch_size": 3, "trainer.max_steps": 6}
        self.plan = plan = make_plan(feedback_config(folder, backbone, kind, changes, **keys))
        self.step, record = build_train_step(plan, join_world(plan.placement))
        model = self.step.runner.model
        self.data, _ = prepare_targets(plan, model, record.archive.backbone.fingerprint)
        self.rollouts = plan.rewards and Rollouts(plan, LivePredictor(plan, model))
        for number in range(3):
            self.step.run(self.rows(number), number + 1, 0.03)
        settings = peft.LoraConfig(
            r=3, lora_alpha=3, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        self.peer = peft.get_peft_model(load_reference(backbone), settings)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(backbone)
        self.tokenizer.pad_token = self.tokenizer.eos_token = self.tokenizer.convert_ids_to_tokens(
            0
        )
        self.arguments = {"output_dir": folder / "trl", "use_cpu": True, "bf16": False}
        self.arguments |= {"report_to": [], "per_device_train_batch_size": ROWS}

    def rows(self, step):
        examples = self.data.examples(step * ROWS)
        if not self.rollouts:
            return [example.row for example in examples]
        return self.rollouts.rows(examples, self.step.table.current_parts(), step)

    def their_parameter(self, array):
        _, factor, layer, part = array.split("_")
        block = "self_attn" if part in MODULES else "mlp"
        path = f"base_model.model.model.layers.{layer}.{block}.{MODULES.get(part, part)}_proj"
        return self.peer.get_parameter(f"{path}.lora_{factor.upper()}.default.weight")

    def assert_equal(self, rows, their_loss):
        """TRL's trainer must be made by now, so that its reference is the bare model."""
        leaves = self.step.table(step=1).as_leaves()
        with torch.no_grad():
            for name, values in leaves["kind"].items():
                self.their_parameter(name).copy_(values)
        ours, theirs = self.step.runner.backward(rows, leaves), their_loss()
        theirs.backward()
        assert ours.item() == pytest.approx(theirs.item(), rel=TOLERANCE)
        for name, gradient in gradients_of(leaves)["kind"].items():
            assert relative_error(gradient, self.their_parameter(name).grad) < TOLERANCE, name


def input_ids(row):
    return row.decoder_ids[: row.answer_start].tolist()


@pytest.mark.parametrize("sft_weight", [0, 0.6])
def test_dpo(tiny, tmp_path, sft_weight):
    both = Beside(tiny("llama3"), tmp_path, "pairs", beta=0.3, sft_weight=sft_weight)
    data = datasets.Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}])
    losses = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, sft_weight]}
    config = trl.DPOConfig(beta=0.3, **(losses if sft_weight else {}), **both.arguments)
    trainer = trl.DPOTrainer(
        both.peer, args=config, train_dataset=data, processing_class=both.tokenizer
    )
    rows, pairs = both.rows(3), []
    for row in rows:
        chosen, rejected = (x.ids.tolist() for x in row.continuations)
        pairs.append({"prompt_ids": input_ids(row), "chosen_ids": chosen, "rejected_ids": rejected})
    # TRL's supervised term is a mean over a pass's tokens, and ours over a row's.
    passes = list(map(trainer.data_collator, [[x] for x in pairs] if sft_weight else [pairs]))
    both.assert_equal(
        rows, lambda: sum(trainer.compute_loss(both.peer, x) for x in passes) / len(passes)
    )


def test_kto(tiny, tmp_path):
    settings = {"beta": 0.2, "desirable_weight": 1.5, "undesirable_weight": 0.7}
    both = Beside(tiny("llama3"), tmp_path, "marks", **settings)
    data = datasets.Dataset.from_list([{"prompt": "a", "completion": " b", "label": True}] * 2)
    config = trl.KTOConfig(**settings, **both.arguments)
    trainer = trl.KTOTrainer(
        both.peer, args=config, train_dataset=data, processing_class=both.tokenizer
    )
    rows = list(both.data.training.rows)
    batch = [
        {
            "prompt_ids": input_ids(row),
            "completion_ids": row.continuations[0].ids.tolist(),
            "KL_completion_ids": row.mismatched.ids.tolist(),
            "label": bool(row.continuations[0].reward),
        }
        for row in rows
    ]
    both.assert_equal(rows, lambda: trainer.compute_loss(both.peer, trainer.data_collator(batch)))
    assert trainer._metrics["train"]["kl"][-1] > 0.01


def test_grpo(tiny, tmp_path):
    both = Beside(tiny("llama3"), tmp_path, "reward")
    first, second, *others = both.rows(3)
    equal = tuple(x._replace(reward=2.0) for x in first.continuations)
    drawn_twice = (second.continuations[0]._replace(draws=2), *second.continuations[1:3])
    rows = [
        replace(first, continuations=equal),
        replace(second, continuations=drawn_twice),
        *others,
    ]
    samples = [(row, x) for row in rows for x in row.continuations for _ in range(x.draws)]

    def rollout(prompts, trainer):
        return {
            "prompt_ids": [input_ids(row) for row, _ in samples],
            "completion_ids": [x.ids.tolist() for _, x in samples],
            "logprobs": None,
        }

    arguments = both.arguments | {"per_device_train_batch_size": len(samples)}
    trainer = trl.GRPOTrainer(
        both.peer,
        lambda **_: [x.reward for _, x in samples],
        trl.GRPOConfig(num_generations=4, **arguments),
        datasets.Dataset.from_list([{"prompt": "a"}] * ROWS),
        processing_class=both.tokenizer,
        rollout_func=rollout,
    )
    trainer.current_gradient_accumulation_steps = 1
    both.peer.train()
    batch = trainer._generate_and_score_completions([{"prompt": "a"}] * len(samples))
    both.assert_equal(rows, lambda: trainer.compute_loss(both.peer, batch))
