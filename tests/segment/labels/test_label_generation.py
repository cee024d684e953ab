from helpers import drop_columns

from groundling import Segmenter


def test_label_takes_arguments_from_actions():
    def build_row(item):
        return {
            "actions": ["walk", "walk", f"grab {item}"],
            "plan": [f"go to the {item}", f"pick up the {item}"],
        }

    [predicted] = (
        Segmenter()
        .fit([build_row("mug"), build_row("cup")])
        .predict(drop_columns([build_row("knife")], "plan"))
    )
    assert predicted["spans"] == [[0, 2, "go to the knife"], [2, 3, "pick up the knife"]]


def test_label_names_held_object_whichever_skill_picked_it_up():
    def build_row(item, box=None):
        pickup_actions = [f"open {box}", f"grab {item}", f"shut {box}"] if box else [f"grab {item}"]
        label = f"take the {item} out of the {box}" if box else f"pick up the {item}"
        spans = [
            [0, len(pickup_actions), label],
            [len(pickup_actions), len(pickup_actions) + 1, f"put the {item} on the shelf"],
        ]
        return {"actions": [*pickup_actions, "place shelf"], "spans": spans}

    segmenter = Segmenter().fit(
        [*map(build_row, ["mug", "cup", "pan", "pot"]), build_row("egg", "fridge"), build_row("key", "safe")]
    )
    tests = [build_row("pen", "drawer"), build_row("pen")]
    assert [r["spans"] for r in segmenter.predict(drop_columns(tests, "spans"))] == [
        r["spans"] for r in tests
    ]
