"""Where a model's files come from: a folder, or one commit on the hub."""

import json
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from baton.config.options import OptionError
from baton.errors import StartupError

_LISTING_VERSION = 1  # of the lists of files in the hub's cache
_TEMPLATES_FOLDER = "additional_chat_templates/"


@dataclass(frozen=True)
class Source:
    name: str
    commit: str | None = None

    @classmethod
    def pin(cls, name: str, revision: str | None = None, first_file: str = "config.json") -> "Source":
        """Resolve a branch or a tag once, so that a push cannot give two nodes different files."""
        if cls(name).folder:
            if revision:
                raise OptionError("revision", f"needs a model on the hub, but {name!r} is a folder")
            return cls(name)
        config = cls(name, revision).find(first_file)
        if revision and not config:
            raise OptionError("revision", f"is {revision!r}, but {name!r} has no {first_file} there")
        return cls(name, config.parent.name if config else None)  # the hub's cache has a folder for each commit

    @property
    def folder(self) -> Path | None:
        path = Path(self.name).expanduser()
        return path.absolute() if path.is_dir() or self.name.startswith((".", "/", "~")) else None

    def find(self, file: str) -> Path | None:
        """Return a file's path, after fetching the file if need be.

        None means that the file does not exist, as the hub says or as the cache has recorded. If neither can tell,
        that is an error: a model without its generation_config.json or its template would answer otherwise.
        """
        if folder := self.folder:
            return folder / file if (folder / file).is_file() else None

        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError, RemoteEntryNotFoundError

        try:
            if self._is_recorded_as_absent(file):
                return None
            return Path(hf_hub_download(self.name, file, revision=self.commit))
        except RemoteEntryNotFoundError:
            self._record_as_absent(file)
            return None
        except HFValidationError:  # nothing on the hub can have such a name
            return None
        except LocalEntryNotFoundError as error:
            if not self._is_mirrors_denial(error.__cause__):
                raise StartupError(self._unreachable(file, error.__cause__ or error)) from error
            self._record_as_absent(file)
            return None
        except Exception as error:  # the hub's client raises many kinds, for a private model or a broken download
            raise StartupError(f"cannot fetch {file} of {self.name!r}: {_one_line(error)}") from error

    def _is_mirrors_denial(self, cause: BaseException | None) -> bool:
        """Tell whether an error means that a mirror lacks the file. A mirror's 404 may lack the hub's header for that.

        A proxy that has lost its hub answers 404 too. So the server must still have a file that it gave us before.
        """
        from huggingface_hub import get_hf_file_metadata, hf_hub_url
        from huggingface_hub.errors import HfHubHTTPError

        if not (isinstance(cause, HfHubHTTPError) and cause.response.status_code == HTTPStatus.NOT_FOUND):
            return False
        repository = self._cached_repository()
        if repository is None:  # the first file of a name, whose absence stops the start anyway
            return True
        snapshot = repository / "snapshots" / str(self.commit)
        known = "config.json" if (snapshot / "config.json").exists() else "adapter_config.json"
        try:
            get_hf_file_metadata(hf_hub_url(self.name, known, revision=self.commit))
        except Exception:  # whatever went wrong, the server has not shown that it works
            return False
        return True

    def _cached_repository(self) -> Path | None:
        """Return the cache's folder for this name, if the commit is one that it has files of.

        A branch or a tag is no such commit. It may have moved, so only the hub can say what it lacks.
        """
        from huggingface_hub import constants

        repository = Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")
        return repository if self.commit and (repository / "snapshots" / self.commit).is_dir() else None

    def _is_recorded_as_absent(self, file: str) -> bool:
        """The cache notes each file that the hub has denied. `hf download` also leaves a list of all that exist."""
        from huggingface_hub import constants, try_to_load_from_cache

        repository = self._cached_repository()
        if repository is None or (repository / "snapshots" / str(self.commit) / file).exists():
            return False
        if (repository / ".no_exist" / str(self.commit) / file).exists():
            return True
        # Transformers fetches every template of that folder with a tokenizer, and notes none as absent.
        # It has done so if the cache has a record of added_tokens.json, which Baton never asks for.
        is_offline_template = constants.HF_HUB_OFFLINE and file.startswith(_TEMPLATES_FOLDER)
        if is_offline_template and try_to_load_from_cache(self.name, "added_tokens.json", revision=self.commit):
            return True
        try:
            listing = json.loads((repository / "trees" / f"{self.commit}.json").read_bytes())
        except (OSError, ValueError):
            return False
        return listing.get("format_version") == _LISTING_VERSION and file not in listing["files"]

    def _record_as_absent(self, file: str) -> None:
        """The hub's client does this itself only if the refusal names the commit, which a mirror's may not."""
        if repository := self._cached_repository():
            record = repository / ".no_exist" / str(self.commit) / file
            with suppress(OSError):  # the cache may be read-only
                record.parent.mkdir(parents=True, exist_ok=True)
                record.touch()

    def _unreachable(self, file: str, cause: BaseException) -> str:
        from huggingface_hub import constants

        reason = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else _one_line(cause)
        at_revision = f" at {self.commit!r}" if self.commit else ""
        problem = f"{file} of {self.name!r}{at_revision} is not in the cache, and the hub does not answer"
        if repository := self._cached_repository():
            snapshot = repository / "snapshots" / str(self.commit)
            remedy = f"start once with the hub in reach, or name the folder {snapshot} if it has all the files"
        else:
            remedy = "check the name, which is no folder here either, and the connection"
        return f"{problem} ({reason:.200}): {remedy}"


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())
