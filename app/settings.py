"""Every setting, each of which is also a `GRADSIGHT_*` environment variable."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from gradsight.app.allowed_urls import as_prefix
from gradsight.app.errors import UserError
from gradsight.app.hosts import is_loopback
from gradsight.app.keys import Keys
from gradsight.models.stores import is_url

DEFAULT_MODEL = "timm/resnet50.a1_in1k"
Precision = Literal["auto", "exact", "fast"]
Task = Literal["classification", "regression", "embedding", "segmentation", "detection"]
LogFormat = Literal["auto", "json", "text"]
_TEXT_SUFFIXES = (".txt", ".json", ".csv", ".yaml", ".yml")
_SECRETS = ("api_keys", "database_url", "allowed_urls")  # A URL may have been given a password.


def _user_folder(variable: str, fallback: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / fallback) / "gradsight"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="GRADSIGHT_", env_ignore_empty=True, frozen=True)

    models: Annotated[list[str], NoDecode] = Field([DEFAULT_MODEL], min_length=1)
    plugins: Annotated[list[str], NoDecode] = []
    arch: str | None = None
    classes: str | Path | None = None
    #: A file, or texts: a list of them, also as JSON or comma-separated.
    prompts: Annotated[str | Path | list[str] | None, NoDecode] = None
    task: Task | None = None
    #: `KEY=VALUE,...`, a dict or an `InputSpec`. It is checked where the model is loaded.
    input: Annotated[Any, NoDecode] = None
    #: The user's own preprocessing: `FILE.py:NAME`, or in Python the function itself.
    input_transform: Annotated[Any, NoDecode] = None
    device: str = "auto"
    precision: Precision = "auto"
    cuda_graphs: bool = True
    reload_seconds: float = Field(2, ge=0, le=86_400)

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    data_dir: Path = Field(default_factory=lambda: _user_folder("XDG_DATA_HOME", ".local/share"))
    cache_dir: Path = Field(default_factory=lambda: _user_folder("XDG_CACHE_HOME", ".cache"))

    api_keys: SecretStr | None = None
    no_auth: bool = False
    allowed_hosts: Annotated[list[str], NoDecode] = []
    #: The prefixes under which an evaluation may name its images and labels by URL.
    allowed_urls: Annotated[list[str], NoDecode] = []
    log_format: LogFormat = "auto"

    max_image_bytes: PositiveInt = 64_000_000
    max_image_pixels: PositiveInt = 120_000_000
    max_volume_bytes: PositiveInt = 2_000_000_000
    max_voxels: PositiveInt = 600_000_000  #: Of one volume or clip, in all its channels.
    max_decoding_bytes: PositiveInt = 800_000_000
    max_robustness_images: PositiveInt = 64
    max_passes: PositiveInt = 10_000
    max_map_passes: PositiveInt = 1_000_000
    max_evaluation_images: PositiveInt = 100_000
    max_unpacked_bytes: PositiveInt = 20_000_000_000
    max_queue: PositiveInt = 128
    max_unfinished_evaluations: PositiveInt = 1000
    client_timeout_seconds: float = Field(30, gt=0, le=3600)

    database_url: SecretStr | None = None
    embedded_worker: bool = True
    local_workers: int = Field(0, ge=0)
    retention_days: float | None = Field(None, gt=0, le=100_000)
    chunk_seconds: float = Field(4, gt=0, le=3600)
    #: Where a worker answers `/healthz` and `/readyz`. By default it opens no port.
    worker_health_port: int | None = Field(None, ge=1, le=65535)
    worker_timeout_seconds: float = Field(20, ge=1, le=3600)

    def for_volumes(self) -> Self:
        """Give the settings of a model of volumes, whose images have limits of their own."""
        limits = {"max_image_bytes": self.max_volume_bytes, "max_image_pixels": self.max_voxels}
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
        given_as = "unusable" if name in _SECRETS else repr(first["input"])
        reason = first["msg"].removeprefix("Value error, ")
        raise UserError(
            f"The setting {name} (GRADSIGHT_{name.upper()}) is {given_as}: {reason}."
        ) from None


def comma_separated(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]
