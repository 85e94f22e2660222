"""One case of each kind, all in one world, so that they are quick enough for `make test`."""

import pytest

from tests.support.parity import (
    Call,
    Case,
    assert_same_run,
    assert_same_scores,
    read_result,
)
from tests.support.processes import run_in_one_world
from tests.support.runs import records, write_rows

TP, PP, DP = (2, 1, 1), (1, 2, 1), (1, 1, 2)
CASES = {
    "tp": Case("gpt2", "tpmlp", TP),
    "pp": Case("flan-t5", "table", PP, {"micro_batch_size": 1}),
    "dp": Case("gpt2", "tpmlp", DP, {"micro_batch_size": 1}),
    "sequence-parallel": Case("flan-t5", "table", TP, {"sequence_parallel": True}),
}
RESUMED = Case("gpt2", "tpmlp", PP)
ROWS = records(11, ["kind", "echo"])
MODELS = {"tp": "gpt2", "pp": "flan-t5", "dp": "gpt2"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("two-ranks")


@pytest.fixture(scope="module")
def calls(tuned, folder):
    """For each model, by method."""
    inputs = {"generate": ROWS, "evaluate": write_rows(folder / "rows.jsonl", ROWS[:5])}
    return {
        model: {
            method: Call(method, str(tuned(model)), [], given, {"max_batch_size": 5})
            for method, given in inputs.items()
        }
        for model in set(MODELS.values())
    }


@pytest.fixture(scope="module", autouse=True)
def world(case_config, calls, folder):
    """A model is loaded on each layout and asked, all the runs train, and each is asked again."""

    def ask(moment):
        return [
            call.job(layout, folder / f"{layout}-{method}-{moment}", keep=True)
            for layout, model in MODELS.items()
            for method, call in calls[model].items()
        ]

    resumed = case_config(RESUMED)
    stopped = case_config(CASES["tp"]) | {"exp_manager": resumed["exp_manager"], "stop_after": 3}
    runs = [*map(case_config, CASES.values()), stopped, resumed]
    world = run_in_one_world(2, [*ask("first"), *runs, *ask("again")])
    assert world.returncode == 0, world.stderr
    return world


@pytest.mark.parametrize("kind", CASES)
def test_training_gives_the_unsharded_answer(kind, case_config, unsharded):
    assert_same_run(case_config(CASES[kind]), unsharded(CASES[kind]))


def test_a_run_resumes_on_another_layout(world, case_config, unsharded):
    assert world.stderr.count("resuming after step 3") == 1
    assert_same_run(case_config(RESUMED), unsharded(RESUMED))


def assert_answers_equal_one_process(calls, folder, layout, moment):
    expected = {method: call.in_one_process for method, call in calls[MODELS[layout]].items()}
    assert read_result(folder / f"{layout}-generate-{moment}") == expected["generate"]
    assert_same_scores(read_result(folder / f"{layout}-evaluate-{moment}"), expected["evaluate"])


@pytest.mark.parametrize("layout", MODELS)
def test_inference_equals_one_process(calls, folder, layout):
    assert_answers_equal_one_process(calls, folder, layout, "first")


@pytest.mark.parametrize("layout", MODELS)
def test_a_model_still_answers_after_others_load_and_train_on_other_layouts(calls, folder, layout):
    assert_answers_equal_one_process(calls, folder, layout, "again")
    first, again = (read_result(folder / f"{layout}-evaluate-{x}") for x in ("first", "again"))
    assert again["loss"] == first["loss"]
