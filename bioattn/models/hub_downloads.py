"""Download files from the Hugging Face Hub. A cached file is used without any request."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from bioattn._core.errors import InputError, summarize_error


def split_revision(name: str) -> tuple[str, str | None]:
    """Split `name@revision` into (name, revision), where the revision is None if there is no `@`."""
    base, separator, revision = name.partition("@")
    if separator and not revision:
        raise InputError(f"{name} has no revision after its @; specify a branch, a tag or a commit hash")
    return base, revision or None


def fetch_file(repository: str, filenames: Sequence[str], revision: str | None = None) -> Path:
    """Return the local path of the first cached one of `filenames`, else download the first on the Hub."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    for filename in filenames:
        if isinstance(path := try_to_load_from_cache(repository, filename, revision=revision), str):
            return Path(path)
    for filename in filenames[:-1]:
        with suppress(RemoteEntryNotFoundError):
            return Path(hf_hub_download(repository, filename, revision=revision))
    return Path(hf_hub_download(repository, filenames[-1], revision=revision))


def get_commit_hash(cached_file: Path) -> str:
    """Return the commit of a file in the Hub's cache, whose path includes `snapshots/<commit>/`."""
    return next(parent.name for parent in cached_file.parents if parent.parent.name == "snapshots")


@contextmanager
def translate_load_errors(subject: str, repository: str) -> Iterator[None]:
    """Turn a failure to get `subject` ("the weights") from `repository` into an InputError with a remedy."""
    try:
        yield
    except Exception as error:  # network errors and errors from corrupt files have no common base class
        message = f"cannot get {subject} of {repository}: {_build_error_message(error, repository)}"
        raise InputError(message) from error


def _build_error_message(error: BaseException, repository: str) -> str:
    """Return the cause and remedy of a known Hub error, or else the first line of the error's message."""
    from huggingface_hub import errors

    # transformers raises an OSError from the Hub's own error.
    for cause in (error, error.__cause__):
        if isinstance(cause, errors.GatedRepoError):
            return (
                f"the repository is gated; request access at https://huggingface.co/{repository}, "
                "then run `hf auth login` or set HF_TOKEN"
            )
        if isinstance(cause, errors.RepositoryNotFoundError):
            return "the Hub has no such repository; check the name, or run `hf auth login` if it is private"
        if isinstance(cause, errors.RevisionNotFoundError):
            return "the repository has no such revision; put a branch, a tag or a full commit hash after @"
        if isinstance(cause, errors.LocalEntryNotFoundError):
            return (
                f"it is not cached and the Hub is unreachable ({summarize_error(cause.__cause__ or cause)}); "
                f"run `hf download {repository}` on a machine with a network, and copy its HF_HOME here"
            )
    return summarize_error(error)
