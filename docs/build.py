"""MkDocs hooks that keep the repository's layout, and generate the reference pages from the code."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

import bioattn
from bioattn._core.errors import format_flag
from bioattn.cli.parser import POSITIONAL_OPTIONS
from bioattn.experiments.config import COMMANDS
from bioattn.experiments.config.fields import OptionSpec, get_option_specs

ROOT = Path(__file__).parents[1]
PUBLISHED_PATTERNS = (
    *(
        "README.md",
        "CHANGELOG.md",
        "CONTRIBUTING.md",
        "CITATION.cff",
        "docs/*.md",
        "docs/site.css",
        "notebooks/*.ipynb",
    ),
    *("figures/README.md", "figures/*.png", "figures/poster.*"),
    *("figures/results/**/*.png", "figures/results/commits.toml"),
)


def on_files(files: Files, config: Any) -> Files:
    """Publish files at their repository paths, so that links work both there and on the site."""
    theme_files = [file for file in files if file.src_dir != config.docs_dir]
    paths = sorted(
        path.relative_to(ROOT).as_posix() for pattern in PUBLISHED_PATTERNS for path in ROOT.glob(pattern)
    )
    project_files = [File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths]
    return Files([*theme_files, *project_files])


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Append the generated reference to docs/options.md and docs/api.md."""
    generate_sections = {"docs/options.md": _generate_options, "docs/api.md": _generate_api}.get(
        page.file.src_uri
    )
    return "\n".join([markdown, *generate_sections()]) if generate_sections else markdown


def _generate_options() -> Iterator[str]:
    """Yield the Markdown lines of a table of each command's options."""
    for command, options in COMMANDS.items():
        yield f"\n## bioattn {command}\n\n{options.__doc__}\n\n| Option | Meaning |\n|---|---|"
        for option in get_option_specs(options).values():
            yield f"| `{_format_usage(command, option)}` | {option.help} |"


def _format_usage(command: str, option: OptionSpec) -> str:
    """Format an option as it is typed: a positional argument, a flag, or a config-only `[name]`."""
    value = (option.metavar or option.name.upper()) + ("..." if option.is_list else "")
    if option.name == POSITIONAL_OPTIONS.get(command):
        return value
    if not option.has_flag:
        return f"[{option.name}]"
    return format_flag(option.name) if option.value_type is bool else f"{format_flag(option.name)} {value}"


def _generate_api() -> Iterator[str]:
    """Yield a mkdocstrings directive for each public function and class."""
    for package in (bioattn, bioattn.plots, bioattn.signatures, bioattn.nn):
        yield f"\n## {package.__name__}\n"
        names = sorted((name for name in dir(package) if not name.startswith("_")), key=str.casefold)
        for member in (getattr(package, name) for name in names):
            if (inspect.isfunction(member) or inspect.isclass(member)) and "bioattn" in member.__module__:
                if "__signature__" in vars(member):  # else mkdocstrings documents the wrapped function
                    vars(member).pop("__wrapped__", None)
                yield f"::: {member.__module__}.{member.__name__}\n"
