"""Downloading model files from huggingface.co, by names such as `hf://owner/name@revision`."""

import re
from pathlib import Path

from deeppose.errors import ModelError

_PREFIX_PATTERN = re.compile(r"hf:[/\\]")  # `Path` turns "hf://" into "hf:/", or "hf:\" on Windows
_WORD = r"\w[\w.-]*"
_NAME_PATTERN = re.compile(rf"hf://?({_WORD}/{_WORD})/?(?:@({_WORD}(?:/{_WORD})*))?", re.ASCII)


def is_hub_name(source: object) -> bool:
    return isinstance(source, str | Path) and bool(_PREFIX_PATTERN.match(str(source)))


def download_hub_file(source: str | Path, file_name: str) -> Path:
    """Return the path of a file of the repository `source` in the hub's cache.

    The hub's client updates the cache, and uses it as it is when there is no connection.
    """
    import huggingface_hub
    from huggingface_hub import errors

    if not (match := _NAME_PATTERN.fullmatch(str(source).replace("\\", "/"))):
        raise ModelError(
            f"{str(source)!r} is not a hub name; write hf://owner/name or hf://owner/name@revision"
        )
    repository, revision = match.groups()
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file_name, revision=revision))
    except errors.GatedRepoError:
        problem = "is gated; request access on its page, and run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "does not exist or is private; correct the name, or run `hf auth login`"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision}; give a branch, a tag or a commit"
    except errors.LocalEntryNotFoundError:
        problem = "is not in the hub's cache, and the hub cannot be reached; connect and try again"
    except errors.EntryNotFoundError:
        problem = f"has no {file_name}; give a repository that `save_pretrained` wrote"
    except Exception as error:  # the hub's client and its HTTP library have no common base class
        problem = f"cannot be downloaded ({type(error).__name__}); try again, or give a local file"
    raise ModelError(f"hf://{repository} {problem}")
