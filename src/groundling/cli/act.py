"""`groundling act`."""

import sys
from contextlib import ExitStack, closing, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from groundling.act.agent import Agent
from groundling.act.envs.factory import EnvFactory
from groundling.act.reporting import EvaluationReport
from groundling.act.training.env_profile import check_mission
from groundling.cli import terminal
from groundling.cli.command_context import CommandContext
from groundling.cli.options import ActOptions, CommonOptions, InputOptions, drop_unset
from groundling.cli.table_reader import TableReader
from groundling.data.safe_writes import replace_file
from groundling.errors import InputError
from groundling.runtime.user_imports import REFERENCE_PATTERN

DISPLAY_COLUMNS = (
    "mission",
    "split",
    "episodes",
    "success",
    "success_low",
    "success_high",
    "success_at_end",
    "unknown_words",
)
AGENT_SETTINGS = (
    "network",
    "fusion",
    "steps",
    "environments",
    "epochs",
    "discount",
    "learning_rate",
    "sample",
    "code",
    "encoder",
)
CLIP_COUNT = 4
MAX_EPISODES = 1_000_000


@dataclass(kw_only=True)
class ActCommand(CommandContext):
    env: str
    act_options: ActOptions

    def __post_init__(self) -> None:
        # `--column mission=KEY` sets the Agent's observation key, which demonstrations also use.
        aliases = self.input_options.aliases
        mission = aliases.pop("mission", [""])[-1] or None
        self.table_reader = TableReader(self.input_options, "demos", "triples", aliases=aliases)
        self.settings = {name: getattr(self.act_options, name) for name in AGENT_SETTINGS}
        self.settings |= {"mission": mission}

    @property
    def _input_paths(self) -> list[Path]:
        return [*self.data_paths, *([Path(self.act_options.triples)] if self.act_options.triples else [])]

    def _check_options(self) -> None:
        options, act_options = self.options, self.act_options
        self._check_learn_option()
        if not self.should_train and (act_options.teacher or act_options.demos or act_options.triples):
            raise InputError("--teacher, --demos and --triples are for training; pass --learn too")
        if options.folds is not None:
            raise InputError("an agent is evaluated on fresh episodes; leave out --folds")
        if options.only_filled or options.top:
            raise InputError("every mission gets one row; leave out --only-filled and --top")
        if act_options.test_arg and not options.test:
            raise InputError("--test-arg is for the environment of --test; give one")
        if act_options.episodes is not None and not 0 < act_options.episodes <= MAX_EPISODES:
            raise InputError(f"--episodes is {act_options.episodes}; give from 1 to {MAX_EPISODES:,}")

    def _read_demos(self) -> Any:
        if not self.data_paths or self.data_paths[0].is_dir():
            return self.data_paths[0] if self.data_paths else None
        return self.table_reader.read_rows(self.data_paths[:1], "demos")

    def _read_triples(self) -> Any:
        if not (triples := self.act_options.triples) or REFERENCE_PATTERN.fullmatch(triples):
            return triples
        return self.table_reader.read_rows([Path(triples)], "triples")

    def _train_and_evaluate(self, agent: Agent) -> list[EvaluationReport]:
        options, act_options = self.options, self.act_options
        env_factories = [EnvFactory(self.env, act_options.env_arguments)]
        if options.test:
            env_factories.append(EnvFactory(options.test.as_posix(), act_options.test_arguments))
            with closing(env_factories[1].make_env()) as test_env:  # fail before training if it is invalid
                check_mission(env_factories[1], test_env, agent.mission)
        if self.should_train:
            demos, triples = self._read_demos(), self._read_triples()
            self.table_reader.check_aliases_used()
            agent.teach(
                self.env, act_options.env_arguments, teacher=act_options.teacher, demos=demos, triples=triples
            )
        if options.save:
            agent.save(options.save)
        clip_count = CLIP_COUNT if options.report else 0
        reports = [
            agent.evaluate(
                factory.target,
                factory.arguments,
                clips=clip_count,
                **drop_unset(episodes=act_options.episodes),
            )
            for factory in env_factories
        ]
        if options.test and reports[1].title == reports[0].title:
            reports[1].title += ", the test"
        return reports

    def run_job(self) -> None:
        self.check_arguments()
        agent = self._create_or_load_job(Agent)
        options = self.options
        with redirect_stdout(sys.stderr):  # keep the environment's output separate from the rows
            reports = self._train_and_evaluate(agent)
        rows = reports[0].rows
        if options.test:
            rows = [
                row | {"split": split}
                for split, report in zip(("train", "test"), reports, strict=True)
                for row in report.rows
            ]
        with ExitStack() as exit_stack:
            if options.report:
                agent.report(*reports).write(exit_stack.enter_context(replace_file(options.report)))
            is_terminal_output = sys.stdout.isatty() and not options.output
            terminal.output_rows(
                sorted(rows, key=lambda row: row["success_high"]) if is_terminal_output else rows,
                DISPLAY_COLUMNS,
                options.output,
                exit_stack,
            )
        print(agent.summary, *reports, sep="\n", file=sys.stderr)


def run_act(env: str, act_options: ActOptions, options: CommonOptions, input_options: InputOptions) -> None:
    ActCommand(
        [act_options.demos] if act_options.demos else [],
        options,
        input_options,
        env=env,
        act_options=act_options,
    ).run_job()
