"""A task as the config names it: rewards, any tools, and how a row becomes a prompt."""

import functools
from dataclasses import replace

from drivetrain import user_code
from drivetrain.checkpoints.source import ModelSource
from drivetrain.config.data import DataConfig
from drivetrain.config.rollouts import EpisodeConfig, RewardConfig
from drivetrain.data.dataset import RowEncoder
from drivetrain.data.example import Example
from drivetrain.data.readers.files import FileRow
from drivetrain.data.readers.row_formats import ChatRow, TextRow, last_user_turn
from drivetrain.data.row_cache.cache import RowConverter
from drivetrain.errors import InputError
from drivetrain.rollouts.tools.call_format import CallFormat
from drivetrain.rollouts.tools.toolbox import Toolbox


class Task:
    """The rewards' and tools' settings, for one model. It loads the tools, since every prompt describes them."""

    def __init__(self, reward: RewardConfig, episodes: EpisodeConfig, data: DataConfig, source: ModelSource) -> None:
        self.reward, self.episodes, self.source = reward, episodes, source
        self.run_file = functools.cache(user_code.run_file)
        """Runs each of the user's files once, so its tools and rewards share their globals."""
        self._encoder = RowEncoder(source.renderer, data, source.spec.context_length)
        self.tools: tuple[Toolbox, CallFormat] | None = None
        if episodes.functions:
            toolbox, form = Toolbox(episodes, self.run_file), CallFormat(source.renderer)
            self.tools, self._schemas = (toolbox, form), toolbox.schemas(toolbox.tools_with(None).values())
            source.add_stop_tokens({form.end})

    @property
    def converter(self) -> RowConverter:
        """`prompt`, with all that it depends on."""
        tools = self.tools and (self._schemas, list(self.tools[0].factories), bool(self.episodes.environment))
        return self._encoder.converter(self.prompt, "prompt", tools)

    def prompt(self, row: FileRow, remarks: set[str]) -> Example:
        """A row's prompt, with the tools. An environment adds its own as each episode starts."""
        if not self.tools:
            return self._encoder.prompt(row, remarks)
        self.tools[0].factory_of(row)
        return self._encoder.prompt(row, remarks, self._with_tools, may_be_empty=bool(self.episodes.environment))

    def _with_tools(self, start: ChatRow | TextRow) -> ChatRow:
        """The conversation up to its user's last turn, as the model is to make the calls after that itself."""
        if not (isinstance(start, ChatRow) and isinstance(self.source.renderer.as_written(start), ChatRow)):
            raise InputError("tools need a prompt that goes through the chat template, and this one is plain text")
        asked = last_user_turn(start)
        messages = start.messages if asked is None else start.messages[: asked + 1]
        arguments = {key: value for key, value in start.template_args.items() if key != "tools"}
        tools = {"tools": self._schemas} if self._schemas else {}
        return replace(start, messages=messages, template_args=arguments | tools)
