"""The commands. Each loads its data before it imports torch, so that a wrong path is reported quickly."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

from bioattn._core.cache import get_cache_directory, get_entries_directory
from bioattn._core.cache_keys import hash_values
from bioattn._core.weight_store import get_used_weights
from bioattn.cli import reports
from bioattn.corpora import describe
from bioattn.experiments import config
from bioattn.experiments.config import common
from bioattn.experiments.config.toml import EXECUTION_OPTIONS

HASH_LENGTH = 6  # digits at the end of an output directory's default name


def resolve_output_directory(options: common.DirectoryOptions, *name_parts: str) -> Path:
    """Return `--out` or else `results/<name_parts>`, with each part shortened and sanitized."""
    name = "-".join(re.sub(r"\W+", "-", part).strip("-")[-40:] for part in name_parts)
    return Path(options.out).expanduser() if options.out else Path("results", name)


def run_sweep_command(options: config.SweepOptions) -> None:
    """Run a sweep, save it, and print each task's summary."""
    corpus = options.load_corpus()
    from bioattn.api import execute_sweep
    from bioattn.experiments.sweep.plan_builder import build_plan
    from bioattn.output.sweeps import save_result

    plan = build_plan(options, corpus)
    settings = {name: value for name, value in options.as_json().items() if name not in EXECUTION_OPTIONS}
    run_hash = hash_values(settings, plan.portable_key, plan.compute_code_key())[:HASH_LENGTH]
    mechanism_names = [mechanism.name for mechanism in plan.mechanisms[:2]]
    directory = resolve_output_directory(options, corpus.name, plan.backbone.name, *mechanism_names, run_hash)
    result = execute_sweep(plan, directory)
    summary = save_result(result, directory, overwrite=options.overwrite)
    for name, task in result.children.items():
        reports.print_task_summary(summary[summary["task"] == name], task.to_dataset())
    if corpus.builtin and not plan.stimulus_table:
        reports.print_builtin_notice(corpus.name)
    reports.print_written_files(directory, "sweep")


def run_signatures_command(options: config.SignatureOptions) -> None:
    """Measure the signatures, save them, and print the verdicts."""
    corpus = options.load_corpus()
    from bioattn.api import execute_signatures
    from bioattn.experiments.signatures.runner import SignatureRunner

    runner = SignatureRunner(options, corpus)
    model_name, run_hash = runner.plan.backbone.name, runner.attrs["experiment"][:HASH_LENGTH]
    directory = resolve_output_directory(options, corpus.name, model_name, "signatures", run_hash)
    reports.print_scorecard(execute_signatures(runner, directory))
    if corpus.builtin:
        reports.print_builtin_notice(corpus.name)
    reports.print_written_files(directory, "signatures")


def run_tuning_command(options: common.TuningOptions) -> None:
    """Measure tuning, save it, and print its quality by layer."""
    corpus, seed, device = options.load_corpus(), options.seed, options.first_device
    import xarray as xr

    from bioattn import Observer, assess_tuning, load_backbone, plots
    from bioattn.attention.physiology.responses import compute_observer_tuning, measure_trial_responses
    from bioattn.output.comparison import get_dataset_directory
    from bioattn.output.serialization import render_figure_files, serialize_dataset

    note = " (built in; use --data for real data)" if corpus.builtin else ""
    print(f"Measuring tuning on {corpus.name}{note}")
    sites, window, untrained = options.sites or None, options.window, options.untrained
    backbone = load_backbone(
        options.model, corpus, sites=sites, window=window, untrained=untrained, seed=seed, device=device
    )
    observer = Observer(
        backbone, corpus, seed=seed, fit_items=options.fit_items, device=device, precision=options.precision
    )
    run_hash = observer.experiment_hash[:HASH_LENGTH]
    directory = resolve_output_directory(options, corpus.name, backbone.name, "curves", run_hash)
    attrs = {
        "experiment": observer.experiment_hash,
        "data": corpus.name,
        "data_digest": corpus.digest(corpus.items, backbone.frontend.form),
        "model": backbone.name,
        "weights_digest": observer.weights_hash,
        "config": json.dumps(options.as_json()),
    }
    get_dataset_directory(directory, "tuning", xr.Dataset(attrs=attrs), options.overwrite).check()
    curves = compute_observer_tuning(observer).assign_attrs(attrs)
    files = {"tuning.nc": serialize_dataset(curves)}
    files |= render_figure_files(plots.tuning_overview(curves), "tuning")
    output = get_dataset_directory(directory, "tuning", curves, options.overwrite)
    output.write(files, weights=get_used_weights())
    quality = assess_tuning(measure_trial_responses(observer, observer.clean_fit))
    reports.print_table(quality.to_dataframe().reset_index())
    reports.print_written_files(directory, "tuning")


def run_pretrain_command(options: common.PretrainOptions) -> None:
    """Train the audio CNN, and print its accuracy."""
    corpus, model, device = options.load_corpus(), options.model, options.first_device
    from bioattn import load_backbone
    from bioattn.models.audio_cnn import compute_test_accuracy

    print(f"Training {model} on {len(corpus.fit_items()):,} fit clips of {corpus.name}, unless cached")
    backbone = load_backbone(model, corpus, window=options.window, seed=options.seed, device=device)
    for label, accuracy in compute_test_accuracy(backbone, corpus).items():
        print(f"Accuracy of {label} on clean test clips: {accuracy:.1%}")


def run_train_command(options: config.TrainingOptions) -> None:
    """Train a network with and without each module, save the comparison, and print it."""
    from bioattn.analysis.training_summary import summarize_training
    from bioattn.api import execute_training
    from bioattn.experiments.module_training.comparison import TrainingComparison

    comparison = TrainingComparison(options)
    run_hash = hash_values(comparison.cache_key, options.attention, options.seeds)[:HASH_LENGTH]
    names = comparison.examples.name, comparison.hyperparameters.model, *options.module_names[:2]
    directory = resolve_output_directory(options, *names, run_hash)
    summary = summarize_training(execute_training(comparison, directory))
    print("\nTest accuracy and its gain, with 95% intervals over seeds")
    reports.print_table(summary.drop(columns=["parameters", "seeds"]))
    reports.print_written_files(directory, "train")


def run_figures_command(options: common.FigureOptions) -> None:
    """Draw the panels and the poster."""
    from bioattn.output.poster.render import draw_figures

    directory = resolve_output_directory(options, "figures")
    *panels, poster = draw_figures(
        options.results, out=directory, layout=options.layout, overwrite=options.overwrite
    )
    print(f"Drew {len(panels)} panels in {directory}, each as PDF, SVG and PNG, with its CSV")
    print("\nWrote", *(f"  {poster}.{extension}" for extension in ("pdf", "svg", "png")), sep="\n")


def run_export_command(options: common.ExportOptions) -> None:
    """Write a result's table of trials and its methods."""
    from bioattn.output.export.writer import export_result

    path = Path(str(options.result)).expanduser().resolve()
    names = [path.parent.name, path.stem] if path.is_file() else [path.name]
    directory = resolve_output_directory(options, *names, "export")
    export_result(path, directory, overwrite=options.overwrite)
    reports.print_written_files(directory, "export")


def run_data_command(options: common.DataOptions) -> None:
    """Describe a corpus, and draw example trials."""
    corpus = options.load_corpus()
    print(describe(corpus))
    from bioattn.output.directory import OutputDirectory
    from bioattn.output.serialization import render_figure_files
    from bioattn.plots.corpus_examples import draw_example_trials

    path = resolve_output_directory(options, corpus.name, "examples")
    directory = OutputDirectory(path, "data", {"data": corpus.name})
    directory.check()
    directory.write(render_figure_files(draw_example_trials(corpus, options.seed), "examples"))
    reports.print_written_files(path, "data")


def run_cache_command(action: str | None) -> None:
    """Print the cache's location and sizes, after clearing it if `action` is "clear"."""
    from bioattn.corpora.download import DOWNLOADS

    cache_directory, entries_directory = get_cache_directory(), get_entries_directory()
    if action == "clear":  # keeps the downloaded corpora
        freed_size = _measure_directory(entries_directory)
        with suppress(FileNotFoundError):
            shutil.rmtree(entries_directory)
        print(f"Freed {reports.format_size(freed_size)}")
    sizes = {path.name: _measure_directory(path) for path in entries_directory.glob("*")}
    downloads = (cache_directory / "data" / name for name in (*DOWNLOADS, "torchvision"))
    sizes["downloads"] = sum(map(_measure_directory, downloads))
    sizes = {kind: size for kind, size in sorted(sizes.items()) if size} | {"total": sum(sizes.values())}
    print(f"The cache is {cache_directory}; set BIOATTN_CACHE to use another directory")
    for kind, size in sizes.items():
        note = ", which clear keeps" if kind == "downloads" else ""
        print(f"  {kind:<12} {reports.format_size(size):>9}{note}")


def _measure_directory(directory: Path) -> int:
    """Return the total size in bytes of the files under `directory`."""
    byte_count = 0
    for path in directory.rglob("*"):
        with suppress(FileNotFoundError):  # another run may delete a temporary file
            byte_count += path.stat().st_size if path.is_file() else 0
    return byte_count
