"""A model's files, in a local folder or on the Hugging Face hub."""

from pathlib import Path
from typing import Any

from megatron_ptune.config.yaml_io import BACKBONE_KEY
from megatron_ptune.utils.errors import UserError, first_few
from megatron_ptune.utils.text_files import read_json_object

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")

_ANY_REVISION = "To take the newest, set model.language_model_revision=main"


class ModelFolder:
    """A model's files by name. The hub's are fetched when asked for, all at one revision."""

    def __init__(self, name: str, setting: str = BACKBONE_KEY, revision: str | None = None) -> None:
        self.name = name
        self.revision: str | None = None
        """The commit, once a file has come from the hub."""
        self._setting, self._asked_for = setting, revision
        path = Path(name).expanduser()
        self._local = path if path.is_dir() else None
        if path.is_file():
            raise self.error("this is a file. Name the folder that holds it")
        if self._local is None and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
            raise self.error("no such folder. Check the path")
        if self._local and revision:
            raise self.error("a folder has no revisions. Leave the revision out")

    @property
    def is_local(self) -> bool:
        return self._local is not None

    @property
    def path(self) -> Path:
        """The path of a local folder."""
        assert self._local is not None
        return self._local

    @property
    def lasting_name(self) -> str:
        """The hub's name, or a folder's full path, which holds from any directory."""
        return str(Path(self.name).expanduser().absolute()) if self.is_local else self.name

    @property
    def short_name(self) -> str:
        return Path(self.name).expanduser().resolve().name if self.is_local else self.name

    def find(self, filename: str) -> Path | None:
        if self._local is None:
            return self._download(filename)
        path = self._local / filename
        return path if path.is_file() else None

    def missing_weights(self) -> list[str]:
        """Returns the weight files that are not on this machine, without fetching any."""
        for filename in WEIGHT_FILES:
            if self._here(filename):
                return []
            index = self._here(f"{filename}.index.json")
            if index is not None:
                shards = set(read_json_object(index).get("weight_map", {}).values())
                return sorted(shard for shard in shards if not self._here(shard))
        return [WEIGHT_FILES[0]]

    def whereabouts(self) -> str:
        """Returns a sentence on which of its files are on this machine."""
        missing = self.missing_weights()
        if not missing:
            return f"{self.name}; its files are all local"
        if self.is_local:
            return f"{self.name}; training needs {first_few(missing)}, which it lacks"
        fetched = ", ".join(missing)
        return f"{self.name}; its files are not all local: `ptune download` fetches {fetched}"

    def weight_files(self) -> list[str]:
        """Returns the weight files of one format. Only a sharded model's index is fetched."""
        for filename in WEIGHT_FILES:
            if self.find(filename):
                return [filename]
            index = self.settings(f"{filename}.index.json").get("weight_map")
            if index:
                return sorted(set(index.values()))
        raise self.error("has no model.safetensors or pytorch_model.bin, whole or in shards")

    def fetch_weights(self) -> None:
        """Fetch all weights now. They would otherwise come one by one, while other ranks wait."""
        for filename in self.weight_files():
            self.require(filename)

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise self.error(f"has no {filename}. Name a complete Hugging Face checkpoint")
        return path

    def settings(self, filename: str) -> dict[str, Any]:
        """Returns the content of a JSON file, or nothing when the model does not have it."""
        path = self.find(filename)
        return {} if path is None else read_json_object(path)

    def _here(self, filename: str) -> Path | None:
        if self._local is not None:
            path = self.find(filename)
            return path if path is not None and path.stat().st_size else None
        from huggingface_hub import try_to_load_from_cache  # slow to import

        cached = try_to_load_from_cache(self.name, filename, revision=self.revision)
        return Path(cached) if isinstance(cached, str) else None

    def _download(self, filename: str) -> Path | None:
        import huggingface_hub as hub  # slow to import
        from huggingface_hub import errors

        if self.revision is not None:
            cached = hub.try_to_load_from_cache(self.name, filename, revision=self.revision)
            if cached is not None:  # a path, or a mark that the file is known not to exist
                return Path(cached) if isinstance(cached, str) else None
        try:
            revision = self.revision or self._asked_for
            path = Path(hub.hf_hub_download(self.name, filename, revision=revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            raise self.error(
                f"this model is gated. Accept its terms at https://huggingface.co/{self.name}, "
                "then set HF_TOKEN"
            ) from None
        except errors.RevisionNotFoundError:
            raise self.error(f"has no revision {revision}. {_ANY_REVISION}") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise self.error(
                "neither a folder nor a model on the hub. Check the name; a private model needs "
                "HF_TOKEN"
            ) from None
        except OSError as error:
            cause = error.__cause__ or error
            # Mirrors answer a plain 404, without the header that marks a missing file.
            is_404 = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404
            if self.revision is not None and (is_404 or hub.constants.HF_HUB_OFFLINE):
                return None
            raise self._unreachable(filename, cause) from None
        self.revision = self.revision or path.parent.name
        return path

    def _unreachable(self, filename: str, cause: BaseException) -> UserError:
        detail = str(cause).strip().partition("\n")[0]
        command, hint = f"ptune download {self.name}", ""
        if self._asked_for:
            command += f" --revision {self._asked_for}"
            hint = f". {_ANY_REVISION}"
        return self.error(
            f"not a folder, and {filename} could not be fetched from the hub ({detail}). Check the "
            f"name and the network. For a node without one, run `{command}` elsewhere and set "
            f"HF_HUB_OFFLINE=1{hint}"
        )

    def error(self, problem: str) -> UserError:
        return UserError(f"{self._setting}: {self.name}: {problem}.")
