"""Generated kitchens and tasks, each with the instructions and navigator's actions that solve it."""

from random import Random

from groundling.worlds.household.house import CELL_SIZE, Goal, Pose, SceneObject, Task

SURFACES = ("CounterTop", "Shelf", "Desk", "Sofa")
APPLIANCES = ("Fridge", "Microwave", "SinkBasin", "FloorLamp")
FOODS = ("Apple", "Bread", "Potato", "Tomato")
OTHER_OBJECTS = ("Mug", "Plate", "Bowl", "Spoon", "Book", "Pencil")
_STATE_CHANGES = {
    "hot": ("heat", "Microwave", "Open Put Close ToggleOn ToggleOff Open Pickup Close"),
    "cold": ("chill", "Fridge", "Open Put Close Open Pickup Close"),
    "clean": ("rinse", "SinkBasin", "Put ToggleOn ToggleOff Pickup"),
}

Subgoal = tuple[str, list[str]]  # an instruction and its actions


def _format_object_type(object_type: str) -> str:
    return "".join(f" {c}" if c.isupper() else c for c in object_type).strip().lower()


def _build_goto_subgoal(object_type: str, rng: Random) -> Subgoal:
    verb = rng.choice(["go to", "walk over to", "find"])
    return f"{verb} the {_format_object_type(object_type)}", [f"GoTo {object_type}"]


def _build_state_subgoals(state: str, object_type: str, rng: Random) -> list[Subgoal]:
    verb, appliance, verbs = _STATE_CHANGES[state]
    actions = []
    for action in verbs.split():
        if action == "Pickup":
            target = object_type
        elif "Toggle" in action and state == "clean":
            target = "Faucet"
        else:
            target = appliance
        name = action.replace("Toggle", "ToggleObject") if "Toggle" in action else f"{action}Object"
        actions.append(f"{name} {target}")
    return [_build_goto_subgoal(appliance, rng), (f"{verb} the {_format_object_type(object_type)}", actions)]


def _generate_room(rng: Random) -> tuple[frozenset[tuple[int, int]], list[SceneObject]]:
    width, depth = rng.randint(10, 18), rng.randint(10, 18)
    wall_cells = [(x, z) for x in (-2, width + 1) for z in range(1, depth, 4)]
    wall_cells += [(x, z) for z in (-2, depth + 1) for x in range(1, width, 4)]
    fixture_types = (*SURFACES, *APPLIANCES)
    positions = {
        fixture_type: (CELL_SIZE * x, 0.9, CELL_SIZE * z)
        for fixture_type, (x, z) in zip(
            fixture_types, rng.sample(wall_cells, len(fixture_types)), strict=True
        )
    }
    objects = [
        SceneObject(object_type, position)
        for object_type, position in [*positions.items(), ("Faucet", positions["SinkBasin"])]
    ]
    for object_type in (*FOODS, *OTHER_OBJECTS, "Knife"):
        receptacle = rng.choice((*SURFACES, "Fridge") if object_type in FOODS else SURFACES)
        objects.append(SceneObject(object_type, positions[receptacle], True, fixture_types.index(receptacle)))
    return frozenset((x, z) for x in range(width) for z in range(depth)), objects


def generate_task(seed: int) -> tuple[Task, list[Subgoal]]:
    """Return a task, and the subgoals that solve it."""
    rng = Random(seed)
    floor, objects = _generate_room(rng)
    object_type = rng.choice(FOODS + OTHER_OBJECTS)
    surface = rng.choice(SURFACES)
    state = rng.choice(["", *_STATE_CHANGES])
    subgoals = [
        _build_goto_subgoal(object_type, rng),
        (
            f"{rng.choice(['pick up', 'take'])} the {_format_object_type(object_type)}",
            [f"PickupObject {object_type}"],
        ),
    ]
    if not state and rng.random() < 0.5:
        mission = f"look at the {_format_object_type(object_type)} by the lamp"
        goal = Goal(object_type, lamp="FloorLamp")
        subgoals += [
            _build_goto_subgoal("FloorLamp", rng),
            ("switch on the floor lamp", ["ToggleObjectOn FloorLamp"]),
        ]
    else:
        mission = " ".join(
            f"put a {state} {_format_object_type(object_type)} on the {_format_object_type(surface)}".split()
        )
        goal = Goal(object_type, surface, state)
        if state:
            subgoals += _build_state_subgoals(state, object_type, rng)
        subgoals += [
            _build_goto_subgoal(surface, rng),
            (
                f"put the {_format_object_type(object_type)} on the {_format_object_type(surface)}",
                [f"PutObject {surface}"],
            ),
        ]
    start_pose = Pose(*rng.choice(sorted(floor)), rng.randrange(4), 30)
    return Task(mission, goal, floor, objects, start_pose), subgoals
