"""The `model` section."""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, ValidationInfo, field_validator

from rollmesh.config.section import ProjectPath, Section, project_path


class HostedConfig(Section):
    """A provider that speaks OpenAI's API."""

    base_url: str = Field(default="https://api.openai.com/v1", pattern=r"^https?://[^/\s]+")
    """What comes before `/chat/completions`."""
    api_key_env: str | None = "OPENAI_API_KEY"
    """The gateway's environment variable that holds the key, which agents never see. `null` sends no key."""
    max_retries: NonNegativeInt = 5
    """How often to repeat a request after a rate limit, a server error or a lost connection."""
    timeout: PositiveFloat = 600
    """The most seconds that the provider may stay silent."""


class OtherModelConfig(HostedConfig):
    """A model that is not the policy, such as a judge. Its calls are traced, and never train."""

    name: str | None = None
    """The provider's name for it. By default, the name that the agent uses."""


class ModelConfig(Section):
    """The policy: the model that agents call and the learner trains."""

    name: str = Field(min_length=1)
    """A Hugging Face hub name, or a folder. With the `openai` engine, the provider's name for the model."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The number type to compute in. `auto` is float32 on a CPU and bfloat16 on CUDA."""
    trust_remote_code: bool = False
    """Let transformers run code that comes with the model."""
    fast_kernels: bool = True
    """Use operators that torch keeps private. Without them the results are the same, and slower."""
    chat_template: ProjectPath | None = None
    """A Jinja file to use in place of the model's own chat template."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `enable_thinking: false`."""
    tool_parser: str = "auto"
    """How the model writes tool calls: `hermes`, `llama-3`, or a family's name in the `renderers` package.

    `auto` goes by the chat template. `fallback` describes the tools in the system prompt, whatever the template can do.
    """
    reasoning_parser: Literal["auto", "think", "none"] = "auto"
    """`think` takes a leading `<think>` block out of the content. `auto` does so if the chat template has the tag."""
    others: dict[str, OtherModelConfig] = {}
    """Model names that do not mean the policy, and where their calls go."""

    @field_validator("name")
    @classmethod
    def _resolve_folder(cls, name: str, info: ValidationInfo) -> str:
        folder = project_path(name, info)
        return str(folder) if name.startswith((".", "/", "~")) or (folder / "config.json").is_file() else name
