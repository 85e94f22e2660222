"""A step on the meta device, which has no values: what only a GPU would otherwise show."""

from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.dry_runs import launches_replaced, step_on_meta_device
from tests.support.models import write_model
from tests.support.runs import DEEP, TPMLP, make_config

ATEN = torch.ops.aten
COPIES = (ATEN._to_copy.default, ATEN.copy_.default)
LAUNCH_NOTHING = {ATEN.empty, ATEN.empty_like, ATEN.new_empty, ATEN._unsafe_view}
BF16 = {"trainer.precision": "bf16"}


class OneDevice(TorchDispatchMode):
    """Fails an operation that mixes devices, as CUDA would. Reading a value fails by itself."""

    def __init__(self):
        super().__init__()
        self.launches = Counter()

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        if operation not in COPIES:
            self._require_one_device(operation, arguments, options)
        if not operation.is_view and operation.overloadpacket not in LAUNCH_NOTHING:
            self.launches[str(operation)] += 1
        return operation(*arguments, **(options or {}))

    def launch(self, kernel, _grid, arguments, options):
        self._require_one_device(kernel, arguments, options)
        self.launches[f"{kernel.fn.__module__}.{kernel.fn.__name__}"] += 1

    def _require_one_device(self, name, *arguments):
        tensors = [x for x in tree_leaves(arguments) if torch.is_tensor(x) and x.ndim]
        assert len({x.device for x in tensors}) <= 1, name


def test_the_mode_catches_both_faults():
    on_meta = torch.ones(3, device="meta")
    with OneDevice():
        with pytest.raises(AssertionError):
            on_meta[torch.tensor([0])]
        with pytest.raises(RuntimeError, match="meta"):
            on_meta.sum().item()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("name", "changes"), [("gpt2", TPMLP), ("qwen3", DEEP), ("mistral", {}), ("flan-t5", DEEP)]
)
def test_a_step_stays_on_its_device_and_reads_nothing(tiny, tmp_path, name, changes, fused):
    config = make_config(tmp_path, tiny(name), changes | BF16)
    rows, train_step = step_on_meta_device(config, fused=fused)
    with (
        OneDevice() as mode,
        launches_replaced(mode.launch) if fused else nullcontext(),
    ):
        batch = train_step.runner.prepare(rows, 4)
        totals = train_step.measure(batch, step=1, wants_to_stop=lambda: False)
        train_step.optimizer.step()
    assert totals.is_meta
    assert all(parameter.grad.is_meta for parameter in train_step.table.parameters())


@pytest.mark.parametrize(("changes", "most"), [({}, 23), (DEEP, 24)], ids=["shallow", "deep"])
def test_the_launches_of_a_llama_layer(tmp_path, changes, most):
    """Forward and backward, with a shared prefix: what one more layer adds to a microbatch."""

    def launches(layers):
        folder = tmp_path / str(layers)
        folder.mkdir()
        backbone = write_model(folder, "llama2", num_hidden_layers=layers)
        rows, train_step = step_on_meta_device(
            make_config(folder, backbone, changes | BF16), fused=True
        )
        prompts = train_step.table(step=1).as_leaves()
        with OneDevice() as mode, launches_replaced(mode.launch):
            train_step.runner.backward(rows, prompts)
        return mode.launches

    one_layer = launches(4) - launches(3)
    assert one_layer["aten.mm.default"] + one_layer["aten.addmm.default"] == 8
    assert one_layer.total() <= most, one_layer
