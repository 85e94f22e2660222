"""Our whole training step beside PEFT's: same model, rows, threads and dtype, in alternation.

python -m benchmarks.step_time --config FILE [KEY=VALUE ...]
"""

import argparse
import statistics
import time

import torch
import transformers

from benchmarks.peer import padded_batch, with_prompt
from megatron_ptune.backbones.backbone import open_backbone
from megatron_ptune.parallel.world import choose_device, join_world
from megatron_ptune.training.assembly import assemble_tuner
from megatron_ptune.training.job import read_config
from megatron_ptune.training.plan import plan_run

WARM_UP_STEPS = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", required=True)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()

    config, _ = read_config(options.config, ["trainer.precision=32", *options.overrides])
    plan = plan_run(config, open_backbone(config))
    world = join_world(
        plan.backbone.layout, choose_device(config.trainer.accelerator), config.trainer.timeout
    )
    tuner, _ = assemble_tuner(plan, world)
    lr = config.model.optim.lr
    assert lr is not None
    (start,) = tuner.table.finished().values()
    is_t5 = plan.backbone.architecture.has_encoder
    kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(config.model.language_model_path, dtype=torch.float32)
    peer, prompt = with_prompt(model.to(world.device), start)
    optimizer = torch.optim.AdamW([prompt], lr=lr)

    ours, theirs = [], []
    for step in range(WARM_UP_STEPS + options.steps):
        indices = plan.sampler.batch(step * config.model.global_batch_size)
        rows = [plan.training_rows[index] for index in indices]
        prompt.data.copy_(tuner.table(step + 1))  # so that the losses stay comparable

        started = time.perf_counter()
        loss = tuner.step(rows, step + 1, lr).loss
        ours.append(time.perf_counter() - started)

        started = time.perf_counter()
        optimizer.zero_grad()
        expected = peer(**{k: v.to(world.device) for k, v in padded_batch(rows).items()}).loss
        expected.backward()
        torch.nn.utils.clip_grad_norm_([prompt], 1.0)
        optimizer.step()
        torch.testing.assert_close(loss, expected.item(), rtol=1e-4, atol=0)
        theirs.append(time.perf_counter() - started)

    our_time, their_time = (statistics.median(t[WARM_UP_STEPS:]) for t in (ours, theirs))
    print(
        f"{config.model.matmul} matmul: {our_time:.3f} s a step, PEFT {their_time:.3f} s, "
        f"{their_time / our_time:.1f}×; losses equal"
    )


if __name__ == "__main__":
    main()
