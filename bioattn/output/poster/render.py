"""Find saved results, and render their panels and the poster to files."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from joblib import Parallel, cpu_count, delayed

from bioattn._core import output_manifest
from bioattn._core.errors import InputError
from bioattn._core.logging import make_progress_bar
from bioattn._core.validation import as_list
from bioattn.output.directory import OutputDirectory, finish_pending_write
from bioattn.output.poster.composition import render_poster
from bioattn.output.poster.introduction_panels import build_introduction_panels
from bioattn.output.poster.layout import Layout, build_default_layout, read_layout, serialize_layout
from bioattn.output.poster.panel import Panel, draw_standalone_panel
from bioattn.output.poster.recording_panels import build_scorecard_panel, iter_recording_panels
from bioattn.output.poster.sweep_panels import iter_sweep_panels
from bioattn.output.scorecards import SCORECARD_FILE, load_scorecard
from bioattn.output.serialization import PathLike, read_dataset, serialize_table, validate_path

POSTER_STEM, LAYOUT_FILE = "poster", "poster.toml"
(INDEX_FILE,) = output_manifest.OUTPUT_FILE_NAMES["figures"]
BUNDLED_RESULTS = Path(__file__).resolve().parents[3] / "figures" / "results"
BUNDLED_LAYOUT = BUNDLED_RESULTS.with_name(LAYOUT_FILE)
FORMATS = ("png", "pdf", "svg")
DPI = 200
PANELS_PER_WORKER = 12
_MAX_NAME_LENGTH = 120


def draw_figures(
    results: Sequence[PathLike] | PathLike = (),
    *,
    out: PathLike,
    layout: PathLike | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Draw every panel that saved results support, and an A0 poster of them.

    Each panel is written as PDF, SVG and PNG, with a CSV of its numbers. Panels of an earlier call are
    replaced if they have the same names. A file that this function did not write, or that has been edited
    since, is never replaced.

    Args:
        results: One or more files or directories, which are searched recursively. By default, the results
            that come with a checkout.
        out: The output directory, which is created if it does not exist.
        layout: A TOML file with the poster's title, sections, panels and conclusions, as in docs/paper.md.
            By default up to 16 panels are chosen, and written to poster.toml for you to edit. Trained
            networks and real data then come first, and each result's main panel before its others.
        overwrite: Whether to remove the other panels of an earlier call. The default is False.

    Returns:
        The panels' paths without a suffix, and then the poster's.
    """
    paths = [results] if isinstance(results, Mapping) else as_list(results)  # a Mapping is an unsaved result
    if not paths and not BUNDLED_RESULTS.is_dir():
        raise InputError("name the results to draw; the bundled results come only with a checkout")
    roots = [validate_path("results", path).resolve() for path in paths] or [BUNDLED_RESULTS]
    introduction = build_introduction_panels()
    panels = _sanitize_names([*introduction, *_iter_result_panels(_find_result_files(roots))])
    if layout is not None or roots == [BUNDLED_RESULTS]:
        layout_path = BUNDLED_LAYOUT if layout is None else validate_path("layout", layout)
        poster = read_layout(layout_path, {panel.name: panel for panel in panels})
    else:
        poster = build_default_layout(introduction, panels[len(introduction) :])
    names = [f"{POSTER_STEM}.{suffix}" for suffix in FORMATS]
    names += [f"{panel.name}.{suffix}" for panel in panels for suffix in output_manifest.PANEL_SUFFIXES]
    directory = OutputDirectory(validate_path("out", out), "figures", overwrite=overwrite, extra_names=names)
    directory.check()

    files = _render_in_parallel(poster, panels)
    owned = output_manifest.get_owned_checksums("figures", directory.path)
    retained = [] if overwrite else [name for name in owned if name != INDEX_FILE]
    sections: dict[str, str | None] = dict.fromkeys(Path(name).stem for name in [*retained, *names])
    sections |= {panel.name: section.title for section in poster.sections for panel, _ in section.entries}
    files[INDEX_FILE] = serialize_table(pd.DataFrame(sections.items(), columns=["panel", "row_on_sheet"]))
    if layout is None and (LAYOUT_FILE in owned or not (directory.path / LAYOUT_FILE).exists()):
        files[LAYOUT_FILE] = serialize_layout(poster)
    directory.write(files, keep=[*retained, LAYOUT_FILE])
    return [*(directory.path / panel.name for panel in panels), directory.path / POSTER_STEM]


def _render_in_parallel(poster: Layout, panels: list[Panel]) -> dict[str, bytes]:
    """Render the poster and each panel with the user's rcParams, and return the contents by file name."""
    current, original = matplotlib.rcParams, matplotlib.rcParamsOrig
    changed = {key: current[key] for key in original if key != "backend" and current[key] != original[key]}
    renderers = {POSTER_STEM: partial(render_poster, poster)}
    renderers |= {panel.name: partial(_render_panel, panel) for panel in panels}
    jobs = [delayed(_render_files)(stem, render, changed) for stem, render in renderers.items()]
    # matplotlib holds the GIL, so this uses processes. Starting one costs as much as drawing several panels.
    worker_count = min(cpu_count(), 1 + len(panels) // PANELS_PER_WORKER)
    files: dict[str, bytes] = {}
    with make_progress_bar("Drawing", len(jobs), "figure") as bar:
        for contents in Parallel(worker_count, return_as="generator", max_nbytes=None)(jobs):
            files |= contents
            bar.update()
    return files


def _render_files(stem: str, render: Callable[[], dict[str, bytes]], rc_params: Any) -> dict[str, bytes]:
    """Return `render()`'s contents by `<stem>.<suffix>`, under `rc_params`, which workers do not inherit."""
    with matplotlib.rc_context(rc_params):
        return {f"{stem}.{suffix}": content for suffix, content in render().items()}


def _render_panel(panel: Panel) -> dict[str, bytes]:
    """Return the contents of a panel's figure files and of its CSV file, by suffix."""
    return draw_standalone_panel(panel).render(FORMATS, DPI) | {"csv": serialize_table(panel.table)}


def _sanitize_names(panels: list[Panel]) -> list[Panel]:
    """Return `panels` with distinct, valid Windows file names, since a name may hold a user's text."""
    by_name: dict[str, Panel] = {}
    for panel in panels:
        name = re.sub(r'[<>:"/\\|?*\x00-\x1f]', "_", panel.name)[:_MAX_NAME_LENGTH]
        while name.lower() in (POSTER_STEM, *by_name):
            name += f"-{len(by_name)}"
        by_name[name.lower()] = replace(panel, name=name)
    return list(by_name.values())


def _find_result_files(roots: list[Path]) -> dict[str, Path]:
    """Find the netCDF files under `roots`, and key each by a unique name from its directory and stem."""
    by_name: dict[str, Path] = {}
    for root in roots:
        if not root.exists():
            raise InputError(f"{root} does not exist")
        for manifest in root.glob(f"**/{output_manifest.MANIFEST_NAME}"):
            finish_pending_write(manifest.parent)
        files = [root] if root.is_file() and root.suffix == ".nc" else sorted(root.glob("**/[!.]*.nc"))
        if not files:
            raise InputError(f"{root} holds no results; give a result's directory or .nc file")
        for file in (file for file in files if file not in by_name.values()):
            prefix = "" if file.parent == BUNDLED_RESULTS else file.parent.name
            name = prefix if prefix.endswith(file.stem) else f"{prefix}-{file.stem}"
            name = re.sub(r"\W+", "-", name).strip("-")
            by_name[f"{name}-{len(by_name)}" if name in by_name else name] = file
    return by_name


def _iter_result_panels(files: dict[str, Path]) -> Iterator[Panel]:
    """Read `files` (netCDF paths by panel name prefix) and yield their panels, those of sweeps last."""
    tasks = {}
    for name, file in files.items():
        if "swept" in (dataset := read_dataset(file)):
            tasks[name] = dataset
        elif file.name == SCORECARD_FILE:
            yield build_scorecard_panel(name.removesuffix("-signatures"), load_scorecard(file.parent))
        else:
            yield from iter_recording_panels(name, dataset, file.parent)
    yield from iter_sweep_panels(tasks)
