import pytest

from groundling.bench.datasets import room_inventories
from groundling.bench.rescore import rooms, step_order


def test_published_prior_and_crosstask_split_match_reported_values(public_data):
    for name in ("room-objects", "lampp-priors", "crosstask"):
        public_data(name)
    homes = room_inventories.load_room_inventories()
    objects, gpt3_table = room_inventories.load_published_prior()
    assert rooms.compute_auc(homes, homes.compute_presence(objects), gpt3_table) == pytest.approx(
        0.87, abs=0.02
    )
    tasks = step_order.load_tasks()
    assert (
        sum(step_order._count_transitions(task.test_videos, len(task.steps)).sum() for task in tasks) == 2131
    )
