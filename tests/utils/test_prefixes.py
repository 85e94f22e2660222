import numpy as np

from megatron_ptune.utils.prefixes import common_length


def test_common_length():
    def of(*sequences):
        return common_length([np.array(sequence) for sequence in sequences])

    assert of([1, 2, 3], [1, 2, 4], [1, 2, 3]) == 2
    assert of([1, 2, 3], [1, 2]) == 2
    assert of([1, 2], [3, 2]) == 0
    assert of([1, 2], []) == 0
