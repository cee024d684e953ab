"""The names that release 0.1.0 documents. A release may add names, but a change here breaks users' code."""

import inspect
import pkgutil
import tomllib
from pathlib import Path

import gymnasium
import pytest

import groundling
from groundling import worlds
from groundling.bench import BENCHMARKS
from groundling.cli.main import app

TOP_LEVEL_NAMES = """
    Agent Describer Domain Explainer Follower InputError Matcher Report Rescorer Segmenter Synthesizer
    Translator annotate ask_lookalikes ask_prior ask_step_order bag_of_symbols_disentanglement check_domain
    if_ join_ load positional_disentanglement rank_libraries read structure topographic_similarity
    tree_reconstruction_error using write write_lerobot
"""

ROW_JOB_MEMBERS = "fit teach predict evaluate cross_validate report save"
UNIT_JOB_MEMBERS = "fit predict evaluate cross_validate report save rows find masks editor"
# Keys are paths below `groundling`, as `resolve_name` takes them.
MEMBERS = {
    "Follower": f"{ROW_JOB_MEMBERS} vocabulary speakers chosen encode decode",
    "Matcher": f"{ROW_JOB_MEMBERS} collisions labels",
    "Segmenter": f"{ROW_JOB_MEMBERS} rename library suggest span_table policy",
    "Synthesizer": f"{ROW_JOB_MEMBERS} export source library",
    "Translator": f"{ROW_JOB_MEMBERS} dictionary lexicon",
    "Rescorer": f"{ROW_JOB_MEMBERS} rescored table weight temperature",
    "Explainer": f"{UNIT_JOB_MEMBERS} analyse",
    "Describer": UNIT_JOB_MEMBERS,
    "Agent": "fit teach predict evaluate report save policy maps without translate manager",
    "Report": "__getitem__ save",
    "core.job": "Learner Job",
    "core.unit_job": "UnitJob",
    "core.domain": "Batch",
    "core.batch": "Batch Outcome",
    "core.batch:Batch": "reset step advice close",
    "core.batch:Outcome": "observations rewards terminated truncated succeeded scored last",
    "units.editing:UnitEditor": "choose evaluate export generate off on",
    "worlds": "experience commands",
    "worlds.arms": "episodes",
    "worlds.buildings": "descriptions",
    "worlds.rooms": "detections prior",
    "worlds.signals": "messages texts",
    "worlds.shapes": "scenes painted_network",
    "worlds.shapes:Scene": "picture",
    "worlds.errands": "teacher COLOURS SHAPES",
    "worlds.logo": "picture",
    "worlds.doom": "teacher",
    "worlds.tabletop": "teacher",
    "worlds.kitchen": "teacher",
    "worlds.household.env": "HouseholdEnv",
    "worlds.household.navigator": "Navigator",
    "worlds.household.demonstrations": "episodes",
}

JOB_SETTINGS = "method seed top minutes workers"
UNIT_JOB_SETTINGS = (
    f"{JOB_SETTINGS} network layer held_out pretrained phrases only_phrases encoder "
    "trust_remote_code encoding"
)
KEYWORDS = {
    "Follower": f"{JOB_SETTINGS} width effort without",
    "Matcher": f"{JOB_SETTINGS} encoder threshold",
    "Segmenter": f"{JOB_SETTINGS} features skills pretrained prior",
    "Synthesizer": f"{JOB_SETTINGS} domain without effort input_columns",
    "Translator": f"{JOB_SETTINGS} phrases",
    "Rescorer": f"{JOB_SETTINGS} lm prompts prior lookalikes contexts scores logits",
    "Explainer": f"{UNIT_JOB_SETTINGS} length beam quantile",
    "Explainer.fit": "probe concepts activations",
    "Describer": f"{UNIT_JOB_SETTINGS} length crops backbone",
    "Describer.fit": "probe activations descriptions captioner",
    "Agent": f"""{JOB_SETTINGS} network fusion mission steps environments epochs discount learning_rate sample
        code encoder""",
    "Agent.fit": "env arguments teacher demos triples",
    "Agent.manager": "picks patience",
    "Agent.evaluate": "episodes clips",
    "Domain": """functions constants input output samples seconds read_input read_output finish type_of draw
        compiled tolerance suggest price""",
    "read": "columns encoding job",
    "write": "force",
    "using": "cluster device",
    "write_lerobot": "rows source folder convention force",
    "ask_lookalikes": "lm prompts",
    "ask_prior": "lm prompts",
    "ask_step_order": "lm prompts",
    "act.reporting:EvaluationReport": "rows",
    "translate.structure.analysis:StructureReport": "meanings",
}

SETTING_VALUES = {
    ("Follower", "method"): "auto rules neural",
    ("Matcher", "method"): "aligned",
    ("Segmenter", "method"): "lattice sl3",
    ("Synthesizer", "method"): "edits laps",
    ("Synthesizer", "domain"): "strings re2 logo scenes",
    ("Translator", "method"): "belief paper released direct",
    ("Rescorer", "method"): "bayes counts lampp",
    ("Explainer", "method"): "beam optimal compexp",
    ("Describer", "method"): "phrases milan",
    ("Agent", "method"): "auto ppo a2c clone dagger talar",
    ("Agent", "network"): "compact paper",
    ("Agent", "fusion"): "spatial gated concat",
    ("Agent", "code"): "auto pointer predicates autoencoder one-hot frozen trained",
}

READING_OPTIONS = "--column --encoding"
OUTPUT_OPTIONS = "--output -o --force"
JOB_OPTIONS = f"""{READING_OPTIONS} {OUTPUT_OPTIONS} --only-filled --save --model --learn --test --folds
    --report --method --top --seed --minutes --workers --cluster --device"""
UNIT_JOB_OPTIONS = f"""{JOB_OPTIONS} --network --layer --activations --test-activations --held-out --phrases
    --only-phrases --pretrained --encoder --trust-remote-code --length"""
COMMAND_OPTIONS = {
    "follow": f"{JOB_OPTIONS} --effort --width --without",
    "match": f"{JOB_OPTIONS} --encoder --threshold",
    "segment": f"{JOB_OPTIONS} --annotations --features --skills --name --convention --prior --pretrained",
    "suggest": f"{READING_OPTIONS} {OUTPUT_OPTIONS} --count --annotations --features --model --seed",
    "synthesize": f"{JOB_OPTIONS} --domain --input-columns --export --effort --without",
    "libraries": f"{READING_OPTIONS} {OUTPUT_OPTIONS} --library --folds --seed",
    "translate": f"{JOB_OPTIONS} --dictionary --phrases",
    "structure": f"{READING_OPTIONS} {OUTPUT_OPTIONS} --listener --meanings --report --seed --workers",
    "rescore": f"{JOB_OPTIONS} --lm --prompt --prior --save-prior --lookalikes --context --scores --logits",
    "explain": f"{UNIT_JOB_OPTIONS} --concepts --test-concepts --beam --quantile --analyse",
    "describe": f"{UNIT_JOB_OPTIONS} --crops --descriptions --captioner --backbone",
    "act": f"""{JOB_OPTIONS} --env-arg --test-arg --teacher --demos --triples --code --encoder --network
        --fusion --steps --environments --epochs --discount --learning-rate --sample --episodes""",
    "units": f"""{OUTPUT_OPTIONS} --find --similarity --top --remove --validation --challenge --max-loss
        --test --force-on --inputs --region --export --network --trust-remote-code --encoder --report
        --encoding""",
    "inspect": f"{READING_OPTIONS} --network --domain --trust-remote-code",
    "demo": "--report --force",
    "play": f"""{READING_OPTIONS} --world --output -o --model --annotations --features --videos --port
        --no-browser --seed""",
    "bench": "--quick --json --workers --cluster --device --minutes --report --force",
}

BENCHMARK_NAMES = """
    blocks strings follow-worlds follow-speed blocks-neural blocks-ladder strings-neural paraphrases
    matcher-settings hapt arms alfred suggest household household-methods segment-speed re2 logo scenes
    libraries synthesis-speed colours birds driving genx translate-speed rooms segmentation steps
    household-search rescore-speed formulas formulas-analyses formulas-scale descriptions editing milan
    unit-uses doom doom-table babyai babyai-race tabletop kitchen talar-baselines joined speed scaling
"""
# The module that registers them, the names in `groundling/NAME-v0`, and their arguments.
ENVIRONMENTS = [
    ("errands", "Errands ErrandsTest", "view continuous contrast held_out"),
    ("doom", "Doom DoomTest", "difficulty split width height use_twin curriculum"),
    ("tabletop", "Tabletop TabletopTest", "patterns"),
    ("tabletop", "TabletopChain", ""),
    ("kitchen", "Kitchen KitchenTest", "sentences onward"),
    ("kitchen", "KitchenChain", ""),
]


def resolve_name(path):
    """`path` is a top-level name, a module, or `module:name`, without the `groundling.` prefix."""
    is_top_level = path.partition(".")[0] in TOP_LEVEL_NAMES.split()
    return pkgutil.resolve_name(f"groundling{':' if is_top_level else '.'}{path}")


def find_missing(expected_names, actual_names):
    return sorted(set(expected_names.split()) - set(actual_names))


def list_keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return [item.name for item in parameters if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)]


def test_top_level_names_are_exported():
    assert find_missing(TOP_LEVEL_NAMES, groundling.__all__) == []
    assert [name for name in TOP_LEVEL_NAMES.split() if not callable(getattr(groundling, name))] == []


@pytest.mark.parametrize("path", MEMBERS)
def test_members_exist(path):
    assert find_missing(MEMBERS[path], dir(resolve_name(path))) == []


def test_segmenter_policy_has_its_members():
    policy = resolve_name("segment.policy.runner:Policy")(None)
    assert find_missing("__call__ instruction done reset", dir(policy)) == []


@pytest.mark.parametrize("path", KEYWORDS)
def test_keywords_are_accepted(path):
    assert find_missing(KEYWORDS[path], list_keywords(resolve_name(path))) == []


@pytest.mark.parametrize(("class_name", "setting"), SETTING_VALUES)
def test_setting_values_are_accepted(class_name, setting):
    values = SETTING_VALUES[class_name, setting].split()
    assert [getattr(resolve_name(class_name)(**{setting: value}), setting) for value in values] == values


@pytest.mark.parametrize("name", ["blocks", "strings", "tiles", "records", "rover"])
def test_worlds_generate_rows(name):
    assert [set(row) for row in worlds.experience(name, 1)] == [{"before", "after"}]
    assert [set(row) for row in worlds.commands(name, 1)] == [{"before", "text", "after"}]


@pytest.mark.parametrize(("module_name", "names", "arguments"), ENVIRONMENTS)
def test_environments_are_registered(module_name, names, arguments):
    resolve_name(f"worlds.{module_name}")
    for name in names.split():
        environment_class = pkgutil.resolve_name(gymnasium.spec(f"groundling/{name}-v0").entry_point)
        assert issubclass(environment_class, gymnasium.Env)
        assert find_missing(arguments, list_keywords(environment_class)) == []


def test_agent_calls_an_environments_twin_method():
    class Environment(gymnasium.Env):
        def twin(self, count, teacher):
            return count, teacher

    source = resolve_name("act.envs.factory:EnvFactory").from_target(Environment, None)
    assert source.make_batched_env(Environment(), 3, print) == (3, print)


@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_commands_take_their_options(command):
    arguments = app[command].assemble_argument_collection()
    assert find_missing(COMMAND_OPTIONS[command], [name for item in arguments for name in item.names]) == []


def test_benchmarks_keep_their_names():
    assert find_missing(BENCHMARK_NAMES, BENCHMARKS) == []


def test_extras_keep_their_names():
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text(encoding="utf-8"))
    extras = "babyai cluster docs doom language logo minari peers robots vision"
    assert find_missing(extras, project["project"]["optional-dependencies"]) == []


@pytest.mark.parametrize("variable", ["GROUNDLING_CACHE", "GROUNDLING_DATA", "GROUNDLING_LM_KEY"])
def test_source_names_each_environment_variable(variable):
    paths = Path(groundling.__file__).parent.rglob("*.py")
    assert any(f'"{variable}"' in path.read_text(encoding="utf-8") for path in paths)
