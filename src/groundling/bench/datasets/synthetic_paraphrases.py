"""Model-labelled commands and paraphrases, on which the Matcher's settings are chosen.

They mirror LIBERO's tasks (put on, put in, push to the front, turn on, open a drawer) with other objects, so
LIBERO-Para is not an independent test of those settings. An object's first name is its training name.
"""

from collections.abc import Iterator
from itertools import permutations
from random import Random
from typing import NamedTuple

OBJECT_SYNONYMS = """
mug: cup, coffee cup, tankard, drinking vessel, ceramic mug
tray: platter, serving board, salver, serving tray, carrier
sofa: couch, settee, loveseat, lounge, divan
pillow: cushion, bolster, headrest, throw pillow
laptop: computer, notebook computer, portable PC, MacBook
desk: table, workstation, bureau, work surface, writing table
lamp: light, lantern, light fixture, reading light
wardrobe: closet, armoire, clothes cupboard, dresser
bin: trash can, wastebasket, garbage, dustbin, rubbish container
tennis ball: ball, felt ball, sphere, sports ball
water jug: pitcher, carafe, ewer, jug, water container
fridge: refrigerator, icebox, cooler, chiller, cold storage
peanut butter: nut spread, spread, peanut paste, jar of spread
toaster: bread toaster, toasting appliance, toaster oven, grill
basket: hamper, wicker bin, pannier, woven container
wrench: spanner, adjustable tool, socket tool, ratchet
toolbox: tool chest, tool case, kit, tool caddy
bench: workbench, work table, counter, worktop
rag: cloth, towel, wipe, duster, washcloth
bucket: pail, tub, can, plastic container
drill: power tool, driver, electric drill, borer
fan: blower, ventilator, air circulator, cooling unit
beaker: flask, glass, lab vessel, measuring cup
scale: balance, weighing machine, weigher, weighing platform
test tube: vial, tube, sample tube, ampoule
heater: radiator, warmer, furnace, heating unit
locker: storage unit, cubby, compartment, safe
phone: mobile, handset, smartphone, cell
book: novel, volume, paperback, textbook
television: TV, screen, telly, monitor
"""
SCENE_COMMANDS = """
put mug tray; put mug desk; put tray desk; put tray mug; put laptop desk; put laptop sofa; put pillow sofa
 on lamp; off lamp; open wardrobe; in pillow wardrobe; put mug lamp
in water_jug fridge; in peanut_butter fridge; in peanut_butter basket; put basket fridge; open fridge
 close fridge; on toaster; put basket toaster; front tray toaster; put water_jug tray; put basket tray
in wrench toolbox; put wrench bench; put toolbox bench; in rag bucket; put rag bench; put rag toolbox
 on drill; on fan; left bucket bench; right bucket bench; top toolbox; bottom toolbox
put beaker scale; put beaker heater; in test_tube beaker; put test_tube scale; on heater; put beaker locker
 middle locker; top locker; front scale heater; put scale beaker; put test_tube locker
put phone book; put book phone; put book sofa; in tennis_ball bin; in tennis_ball basket; on television
 off television; left book television; put phone television; front basket sofa; in book basket
"""
_MOVE_TEMPLATES = (
    "put {x} % {y}|place {x} % {y}|set {x} % {y}|carefully lay {x} % {y}|{x} goes % {y}|I need {x} % {y}"
    "|could you move {x} % {y}?|pick up {x} and leave it % {y}|grab {x}, then position it % {y}"
    "|once you have {x}, get it % {y}|{x} belongs % {y}|I wonder if you could transfer {x} % {y}"
    "|can I have {x} % {y}?|{x} is not % {y} yet|% {y}, put {x}|find {y} and place {x} % it"
    "|make sure that {x} ends up % {y}|it would be nice to see {x} % {y}"
)
_DRAWER_TEMPLATES = (
    "open the % drawer of {x}|pull out the % drawer of {x}|slide {x}'s % drawer open|I need the % "
    "compartment of "
    "{x} opened|go to {x} and pull its % drawer|the % drawer of {x} is still shut|can you access {x}'s % "
    "drawer?"
)
TEMPLATES_BY_VERB = {  # pairs of templates and the words that can replace %
    "put": (_MOVE_TEMPLATES + "|{y} is the spot for {x}", "on|onto|on top of|atop|upon"),
    "in": (_MOVE_TEMPLATES + "|{y} should hold {x}", "in|into|inside|within"),
    "front": (_MOVE_TEMPLATES.replace("put", "push"), "to the front of|in front of|ahead of|before"),
    "left": (_MOVE_TEMPLATES.replace("put", "push"), "to the left of|left of|on the left side of"),
    "right": (_MOVE_TEMPLATES.replace("put", "push"), "to the right of|right of|on the right side of"),
    "on": (
        "turn on {x}|switch {x} on|activate {x}|power up {x}|get {x} going|could you start {x}?|I need {x} on"
        "|fire up {x}|{x} is still off|go to {x} and switch it on|I would like to use {x} now",
        "",
    ),
    "off": (
        "turn off {x}|switch {x} off|deactivate {x}|power down {x}|could you stop {x}?|I need {x} off",
        "",
    ),
    "open": ("open {x}|pull {x} open|I need {x} opened|can you open up {x}?|let me into {x}", ""),
    "close": ("close {x}|shut {x}|push {x} shut|I need {x} closed|{x} is still open|seal {x}", ""),
    "top": (_DRAWER_TEMPLATES, "top|upper|highest|topmost"),
    "middle": (_DRAWER_TEMPLATES, "middle|center|central"),
    "bottom": (_DRAWER_TEMPLATES, "bottom|lower|lowest"),
}
ADJECTIVES = ("small", "metal", "old", "plastic", "clean", "wooden", "nearby")


class MatchingTrial(NamedTuple):
    """Pairs of a sentence and its label."""

    train_examples: list[tuple[str, int]]
    test_examples: list[tuple[str, int]]


def generate_paraphrase_trials(paraphrase_count: int, rng: Random) -> Iterator[MatchingTrial]:
    """Yield one trial per scene, with `paraphrase_count` test paraphrases of each command."""
    synonyms = {
        line.split(":")[0]: line.replace(":", ",").split(", ")
        for line in OBJECT_SYNONYMS.strip().splitlines()
    }

    def sample_object_name(object_name: str) -> str:
        synonym = rng.choice(synonyms[object_name][1:])
        return rng.choices([object_name, synonym, f"{rng.choice(ADJECTIVES)} {object_name}"], [4, 5, 1])[0]

    def generate_sentence(verb: str, object_names: list[str], is_canonical: bool) -> str:
        template, word = (
            choices[0] if is_canonical else rng.choice(choices)
            for choices in (entry.split("|") for entry in TEMPLATES_BY_VERB[verb])
        )
        noun_phrases = [
            f"the {object_name if is_canonical else sample_object_name(object_name)}"
            for object_name in object_names
        ]
        return template.replace("%", word).format(x=noun_phrases[0], y=noun_phrases[-1])

    for scene in SCENE_COMMANDS.strip().replace("\n ", "; ").splitlines():
        commands = [
            (verb, [object_name.replace("_", " ") for object_name in object_names])
            for verb, *object_names in map(str.split, scene.split(";"))
        ]
        yield MatchingTrial(
            [(generate_sentence(*command, True), label) for label, command in enumerate(commands)],
            [
                (generate_sentence(*command, False), label)
                for label, command in enumerate(commands)
                for _ in range(paraphrase_count)
            ],
        )


_ARRANGEMENT_TEMPLATES = (
    "move the {} cube {} the {} cube|{} {} {}|the {} block should be {} the {} block|get {} {} {}, please"
    "|slide the {} one until it is {} the {} one|could the {} cube go {} the {} cube?"
)
_RELATIONS = ("behind", "in front of", "to the left of", "to the right of", "facing", "touching")


def generate_arrangement_trial(shots: int, rng: Random) -> MatchingTrial:
    """Return twelve commands that differ only in the order of two colors, or in one relation.

    Each has `shots` training sentences, and the remaining templates give its test sentences.
    """
    colors = rng.sample(("red", "yellow", "black", "teal", "amber"), 3)
    templates = _ARRANGEMENT_TEMPLATES.split("|")
    goals = [
        (first_color, relation, second_color)
        for relation in rng.sample(_RELATIONS, 2)
        for first_color, second_color in permutations(colors, 2)
    ]
    rng.shuffle(templates)
    train_examples, test_examples = (
        [(template.format(*goal), label) for label, goal in enumerate(goals) for template in split_templates]
        for split_templates in (templates[:shots], templates[shots:])
    )
    return MatchingTrial(train_examples, test_examples)
