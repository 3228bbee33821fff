"""Every setting, each of which is also a `GRADSIGHT_*` environment variable."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from gradsight.app.allowed_urls import as_prefix
from gradsight.app.errors import UserError
from gradsight.app.hosts import is_loopback
from gradsight.app.keys import Keys
from gradsight.models.stores import is_url

if TYPE_CHECKING:
    from gradsight.models.inputs.spec import InputSpec

DEFAULT_MODEL = "timm/resnet50.a1_in1k"
Precision = Literal["auto", "exact", "fast"]
Task = Literal["classification", "regression", "embedding", "segmentation", "detection"]
LogFormat = Literal["auto", "json", "text"]
_TEXT_SUFFIXES = (".txt", ".json", ".csv", ".yaml", ".yml")
_SECRETS = ("api_keys", "database_url", "allowed_urls")  # A URL may have been given a password.


def _user_folder(variable: str, fallback: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / fallback) / "gradsight"


def _setting(default: Any, description: str, **limits: Any) -> Any:
    """Declare a setting. docs/write_settings.py puts its description in the manual."""
    return Field(default, description=description, **limits)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="GRADSIGHT_", env_ignore_empty=True, frozen=True)

    models: Annotated[list[str], NoDecode] = _setting(
        [DEFAULT_MODEL], "The models to serve, comma-separated.", min_length=1
    )
    plugins: Annotated[list[str], NoDecode] = _setting([], "Files or modules, comma-separated.")
    arch: str | None = _setting(None, "One checkpoint's architecture.")
    classes: str | Path | None = _setting(None, "A file of its class names.")
    prompts: Annotated[str | Path | list[str] | None, NoDecode] = _setting(
        None, "Texts that make CLIP or SigLIP a classifier: a file, JSON, or comma-separated."
    )
    task: Task | None = _setting(None, "What its output means.")
    #: In Python it may be a dict or an `InputSpec`. It is checked where the model is loaded.
    input: Annotated[Any, NoDecode] = _setting(None, "Its preprocessing, as `KEY=VALUE,...`.")
    #: In Python it may be the function itself.
    input_transform: Annotated[Any, NoDecode] = _setting(
        None, "Your own preprocessing, as `FILE.py:NAME`."
    )
    device: str = _setting(
        "auto", "The first usable GPU, else the CPU. Or `cpu`, `cuda`, `cuda:N`."
    )
    precision: Precision = _setting("auto", "Or `exact`, or `fast`.")
    cuda_graphs: bool = _setting(True, "Whether a plan may use them.")
    reload_seconds: float = _setting(
        2, "How often a model's files are looked at; 0 for never.", ge=0, le=86_400
    )

    host: str = _setting("127.0.0.1", "The address to listen on.")
    port: int = _setting(8000, "The port; 0 takes a free one.", ge=0, le=65535)
    data_dir: Path = Field(
        default_factory=lambda: _user_folder("XDG_DATA_HOME", ".local/share"),
        description="Where evaluations are kept; by default `~/.local/share/gradsight`.",
    )
    cache_dir: Path = Field(
        default_factory=lambda: _user_folder("XDG_CACHE_HOME", ".cache"),
        description="Plans and the like, safe to delete; by default `~/.cache/gradsight`.",
    )

    api_keys: SecretStr | None = _setting(None, "Each as `name:secret`, comma-separated.")
    no_auth: bool = _setting(
        False, "Make no key, whatever the host. Keys that are set still count."
    )
    allowed_hosts: Annotated[list[str], NoDecode] = _setting(
        [], "With no key, further names to answer as, such as `*.svc.cluster.local`."
    )
    allowed_urls: Annotated[list[str], NoDecode] = _setting(
        [], "The prefixes under which an evaluation may name its images and labels by URL."
    )
    log_format: LogFormat = _setting("auto", "Text in a terminal, else JSON. Or `json`, `text`.")

    max_image_bytes: PositiveInt = _setting(64_000_000, "Of one image file.")
    max_image_pixels: PositiveInt = _setting(120_000_000, "Of one image, by its header.")
    max_volume_bytes: PositiveInt = _setting(
        2_000_000_000, "Of the files of one volume, clip or image of bands."
    )
    max_voxels: PositiveInt = _setting(600_000_000, "Of one volume or clip, in all its channels.")
    max_decoding_bytes: PositiveInt = _setting(
        800_000_000, "The memory of all the images being decoded. Further ones wait."
    )
    max_robustness_images: PositiveInt = _setting(64, "Of one `/v1/robustness` or KServe call.")
    max_passes: PositiveInt = _setting(10_000, "Of one synchronous request.")
    max_map_passes: PositiveInt = _setting(1_000_000, "Of one map in an evaluation.")
    max_evaluation_images: PositiveInt = _setting(100_000, "Of one evaluation.")
    max_unpacked_bytes: PositiveInt = _setting(20_000_000_000, "Of one upload, once unpacked.")
    max_queue: PositiveInt = _setting(
        128, "Synchronous requests in progress. Further ones get 503."
    )
    max_unfinished_evaluations: PositiveInt = _setting(1000, "Of one key's name.")
    client_timeout_seconds: float = _setting(
        30,
        "How long a client may stall or idle. Set it above a load balancer's idle time.",
        gt=0,
        le=3600,
    )

    database_url: SecretStr | None = _setting(
        None, "A `postgresql://` URL, for one data folder. By default, SQLite in that folder."
    )
    embedded_worker: bool = _setting(True, "On Postgres, whether a server also runs evaluations.")
    local_workers: int = _setting(
        0, "How many workers share the server's machine, and so its cores and GPUs.", ge=0
    )
    retention_days: float | None = _setting(
        None, "Delete an evaluation this long after its end. By default, never.", gt=0, le=100_000
    )
    chunk_seconds: float = _setting(4, "About the work that a crash loses.", gt=0, le=3600)
    worker_health_port: int | None = _setting(
        None, "Where a worker answers `/healthz` and `/readyz`, if anywhere.", ge=1, le=65535
    )
    worker_timeout_seconds: float = _setting(
        20, "The silence after which a worker counts as dead; the same in all.", ge=1, le=3600
    )

    def for_input(self, spec: "InputSpec") -> Self:
        """Give the settings of a model. Volumes and bands have limits of their own."""
        if not (spec.is_volume or spec.has_bands):
            return self
        limits = {"max_image_bytes": self.max_volume_bytes}
        if spec.is_volume:
            limits["max_image_pixels"] = self.max_voxels
        return self.model_copy(update=limits)

    @property
    def asks_for_a_key(self) -> bool:
        return self.api_keys is not None or not (self.no_auth or is_loopback(self.host))

    @field_validator("models", "plugins", "allowed_hosts", "allowed_urls", mode="before")
    @classmethod
    def _split(cls, value: Any) -> Any:
        return comma_separated(value) if isinstance(value, str) else value

    @field_validator("prompts", mode="before")
    @classmethod
    def _file_or_texts(cls, value: Any) -> Any:
        if not isinstance(value, str) or is_url(value):
            return value
        if value.lstrip().startswith("["):
            return json.loads(value)
        is_file = value.lower().endswith(_TEXT_SUFFIXES) or os.path.isfile(value)  # noqa: PTH113
        return Path(value) if is_file else comma_separated(value)

    @field_validator("allowed_hosts")
    @classmethod
    def _names(cls, hosts: list[str]) -> list[str]:
        if any("/" in host or host.count(":") == 1 for host in hosts):
            raise ValueError("give names such as gradsight.example.com, with no scheme or port")
        return [host.lower() for host in hosts]

    @field_validator("allowed_urls")
    @classmethod
    def _prefixes(cls, urls: list[str]) -> list[str]:
        return [as_prefix(url) for url in urls]

    @field_validator("api_keys")
    @classmethod
    def _keys(cls, keys: SecretStr | None) -> SecretStr | None:
        if keys is not None:
            Keys(keys.get_secret_value())
        return keys

    @field_validator("database_url")
    @classmethod
    def _postgres(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not url.get_secret_value().startswith(("postgresql://", "postgres://")):
            raise ValueError("give postgresql://USER:PASSWORD@HOST/DATABASE, or none for SQLite")
        return url


def read_settings(**given: Any) -> Settings:
    """The environment's settings. Each value in `given` that is not None overrides its own."""
    try:
        return Settings(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        may_be_secret = name in _SECRETS or name not in Settings.model_fields
        given_as = "unusable" if may_be_secret else repr(first["input"])
        reason = first["msg"].removeprefix("Value error, ")
        raise UserError(
            f"The setting {name} (GRADSIGHT_{name.upper()}) is {given_as}: {reason}."
        ) from None


def comma_separated(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]
