"""Hash the source code and library versions that determine the numbers of each stage of computation."""

import ast
import functools
import hashlib
import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

PACKAGE_DIRECTORY = Path(__file__).parents[1]

Stage = Literal["corpus", "network", "observer", "joint", "sweep", "module_training"]
_FileStatus = tuple[int, int] | None

# Discovery and splitting are left out of the later stages, whose keys hash the items and their split.
_DECODING = (
    *("corpora/decoding/*.py", "corpora/corpus.py"),
    *("av", "numpy", "pillow", "scipy", "soundfile", "soxr"),
)
_NETWORK = (
    *_DECODING,
    *("paradigms/*.py", "models/*.py", "models/tracing/*.py", "models/training/*.py"),
    *("_core/components.py", "_core/devices.py", "_core/precision.py", "_core/presets.py"),
    *("_core/registry.py", "torch", "torchaudio", "torchvision", "timm"),
)
_OBSERVER = (
    *_NETWORK,
    *("models/engine/*.py", "attention/*.py", "attention/mechanisms/*.py", "nn/*.py", "scikit-learn"),
)
_JOINT = (*_OBSERVER, "attention/joint_training/*.py")
STAGES: dict[Stage, tuple[str, ...]] = {
    "corpus": (*_DECODING, "corpora/splitting/*.py"),
    "network": _NETWORK,
    "observer": _OBSERVER,
    "joint": _JOINT,
    "sweep": (*_JOINT, "experiments/sweep/*.py"),
    "module_training": (*_NETWORK, "experiments/module_training/*.py", "nn/*.py"),
}
"""For each stage, the glob patterns of its source files and the names of its libraries."""

_MESSAGE_VARIABLE = re.compile(r"(?i:.*(message|notes?|remedy)(\.append)?)")
_MESSAGE_FUNCTION = re.compile(
    rf"logger\.\w+|make_progress_bar|\w+Error|(\w+\.)?(make|wrap)_\w+_errors?|{_MESSAGE_VARIABLE.pattern}"
)


class _SourceFile(NamedTuple):
    status: _FileStatus
    source: bytes


def hash_stage_source(stage: Stage) -> str:
    """Hash the code that this process runs for `stage`, ignoring comments, docstrings and message text."""
    hashes = [_get_version(library) for library in STAGES[stage] if not library.endswith(".py")]
    for path, file in get_stage_files(stage).items():
        hashes.append(imported_hash := _hash_ast(file.source))
        status = _get_status(path)
        if status != file.status and (edited_hash := _hash_edited_file(path, status)) != imported_hash:
            # This process may have imported or reloaded either version, so its keys must be unique.
            hashes += [edited_hash, _PROCESS_TOKEN]
    return hashlib.sha256(" ".join(hashes).encode()).hexdigest()[:32]


@functools.cache
def get_stage_files(stage: Stage) -> dict[Path, _SourceFile]:
    """Return the status and contents of each source file of `stage` by path, as of bioattn's import."""
    files: dict[Path, _SourceFile] = {}
    for pattern in (pattern for pattern in STAGES[stage] if pattern.endswith(".py")):
        if not _FILES_AT_IMPORT[pattern]:
            raise FileNotFoundError(f"{pattern} of stage {stage!r} matches no file in {PACKAGE_DIRECTORY}")
        files |= _FILES_AT_IMPORT[pattern]
    return files


def _remove_text(tree: ast.Module) -> ast.Module:
    """Remove the docstrings and the text of messages from `tree`, in place, and return it."""
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_docstring(statement)]
        match node:
            case ast.Raise(exc=ast.Call() as call):
                call.args, call.keywords = [], []
            case ast.Call(func=function) if _MESSAGE_FUNCTION.fullmatch(_get_dotted_name(function)):
                node.args, node.keywords = [], []
            case ast.keyword(arg="label", value=ast.JoinedStr()):  # of a progress bar
                node.value = ast.Constant(None)
            case ast.FunctionDef(name=name) if name.endswith("_message"):
                node.body = []
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target) | ast.AugAssign(target=target):
                if _MESSAGE_VARIABLE.fullmatch(_get_dotted_name(target)):
                    node.value = ast.Constant(None)
    return tree


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _get_dotted_name(node: ast.expr) -> str:
    """Return the text of a name or attribute chain, such as `logger.info`, or an empty string."""
    if isinstance(node, ast.Attribute):
        return f"{_get_dotted_name(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


@functools.cache
def _hash_ast(source: bytes) -> str:
    """Hash the syntax tree of Python `source`, without its docstrings and message text."""
    dump = ast.dump(_remove_text(ast.parse(source)), annotate_fields=False)
    return hashlib.sha256(dump.encode()).hexdigest()


@functools.cache
def _hash_edited_file(path: Path, status: _FileStatus) -> str:
    """Hash the current contents of `path`. `status` invalidates the memoized value."""
    try:
        return _hash_ast(path.read_bytes())
    except OSError, SyntaxError, ValueError:  # deleted, or saved in the middle of an edit
        return str(status)


@functools.cache
def _get_version(library: str) -> str:
    from importlib.metadata import version

    return version(library)


def _get_status(path: Path) -> _FileStatus:
    """Return the modification time in nanoseconds and the size of `path`, or None if it is missing."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _read_modules(pattern: str) -> dict[Path, _SourceFile]:
    """Read the importable files that match `pattern`, which excludes editors' lock and backup files."""
    paths = sorted(PACKAGE_DIRECTORY.glob(pattern), key=Path.as_posix)
    return {
        path: _SourceFile(_get_status(path), path.read_bytes()) for path in paths if path.stem.isidentifier()
    }


_PROCESS_TOKEN = os.urandom(8).hex()
# Read at import, so that the hash describes the code that runs even if a file is edited later.
_FILES_AT_IMPORT = {
    pattern: _read_modules(pattern) for pattern in set().union(*STAGES.values()) if pattern.endswith(".py")
}
