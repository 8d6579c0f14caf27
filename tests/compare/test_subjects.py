import torch

from firesteel.compare.subjects import Subjects


def test_the_samples_of_many_blocks_share_one_allocation():
    subjects, blocks = Subjects(), [torch.nn.Linear(8, 8) for _ in range(50)]
    digests = [
        subjects.of(block, ("model.py", 1)).snapshots.of_tensors([("weight", block.weight)])
        for block in blocks
    ]
    assert len({each["weight"].values.untyped_storage().data_ptr() for each in digests}) == 1
