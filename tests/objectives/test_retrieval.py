from megatron_ptune import train
from tests.support.runs import (
    READING_TASKS,
    make_config,
    read_metrics,
    records,
    write_rows,
)

_, _, FIND = READING_TASKS


def test_equal_positives_are_no_negatives_and_the_limit_is_for_training(tiny, tmp_path):
    config = make_config(tmp_path, tiny("bert"), tasks=[FIND | {"num_hard_negatives": 0}])
    write_rows(tmp_path / "train.jsonl", [x | {"pos_doc": "one"} for x in records(4, ["find"])])
    train(config)
    assert read_metrics(config, "train_loss") == [0, 0, 0]
    assert min(read_metrics(config, "val_loss")) > 0
