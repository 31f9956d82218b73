"""Train a network for each module and seed, select weights on validation items, and score test items."""

import json
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version

import numpy as np
import torch
import xarray as xr
from torch import nn

from bioattn._core import cache
from bioattn._core.cache_keys import build_cache_key
from bioattn._core.devices import find_device
from bioattn._core.errors import InputError, format_option
from bioattn._core.logging import logger
from bioattn._core.precision import can_train_in_bfloat16, enforce_strict_arithmetic, select_fastest_dtype
from bioattn.analysis.schema import BASELINE
from bioattn.experiments.config.decorators import expand_options_signature
from bioattn.experiments.config.training import MODEL_DEFAULTS, NetworkOptions, TrainingOptions
from bioattn.experiments.module_training.architectures import build_network
from bioattn.experiments.module_training.examples import load_examples
from bioattn.models.backbone import Backbone
from bioattn.models.leakage import record_training_items
from bioattn.models.tracing.hooks import use_eval_mode
from bioattn.models.training import classifier
from bioattn.models.training.checkpoints import Checkpoint, run_cached_training
from bioattn.models.training.loop import get_state_arrays, load_state_arrays, use_seed
from bioattn.models.training.schedules import CYCLE_VALIDATIONS
from bioattn.nn import count_parameters

LIBRARIES = ("bioattn", "torch", "torchvision", "timm")
METRICS = {  # the dimensions of each metric of a training run
    "label_accuracy": ("label",),
    "validation_loss": ("step",),
    "validation_accuracy": ("step",),
    "best_step": (),
    "parameters": (),
    "seconds": (),
}


@dataclass(frozen=True)
class Hyperparameters:
    """The settings that all runs of a comparison share, defaults resolved. Saved as result attributes."""

    model: str
    steps: int
    batch: int
    rate: float
    augment: str
    precision: str


class TrainingComparison:
    """A grid of training runs, one per module and seed. The constructor validates but does not train."""

    def __init__(self, options: TrainingOptions) -> None:
        self.options, self.device = options, find_device(options.first_device)
        self.examples = examples = load_examples(options, self.device)
        self.splits = {seed: examples.split(seed, options.fit_items) for seed in options.seeds}
        self.split_sizes = {name: len(rows) for name, rows in self.splits[options.seeds[0]]._asdict().items()}
        rows = np.arange(2)
        self.input_shape = examples.build_frontend(rows)(examples.get_stimuli(rows)).shape[1:]
        model = options.model or examples.default_model
        min_map_width = min(self.input_shape[1:]) // (32 if model.startswith("vgg") else 8)
        is_stable = can_train_in_bfloat16(self.device, min_map_width)
        self.dtype = select_fastest_dtype(self.device, options.precision) if is_stable else torch.float32
        self.hyperparameters = settings = self._resolve_hyperparameters(model)
        # `minimize_loss` validates after these steps: 0, and each equal fraction of the total, rounded up.
        self.validation_steps = -(-np.arange(CYCLE_VALIDATIONS + 1) * settings.steps // CYCLE_VALIDATIONS)
        self.cache_key = build_cache_key(
            "module_training",
            examples=examples.content_hash,
            fit_items=options.fit_items,
            size=options.size,
            sites=options.sites,
            hyperparameters=asdict(settings),
            device=self.device.type,
        )
        if options.sites:  # reject an incompatible site now, not after hours of training
            for name in options.module_names:
                self._build_network(name, 0)

    def _resolve_hyperparameters(self, model: str) -> Hyperparameters:
        """Return the hyperparameters of the architecture `model`, validated and with defaults filled in."""
        options, examples, defaults = self.options, self.examples, MODEL_DEFAULTS[model]
        options.validate_model(model)
        if model not in examples.supported_models:
            remedy = f"try {format_option('model', examples.default_model)}"
            raise InputError(f"{model} does not support the inputs of {examples.name}; {remedy}")
        if options.augment == "shift-flip" and not examples.can_flip:
            raise InputError(f"{examples.name} cannot be flipped; use {format_option('augment', 'shift')}")
        item_count = self.split_sizes["train"]
        batch = options.batch or int(np.clip(item_count // 8, 2, defaults.batch))
        if batch > item_count:
            raise InputError(f"{format_option('batch', batch)} exceeds the {item_count} training items")
        min_steps = CYCLE_VALIDATIONS if options.epochs else classifier.MIN_TRAINING_STEPS
        steps = max((options.epochs or defaults.epochs) * item_count // batch, min_steps)
        augment = options.augment or ("none" if model == "mlp" else examples.default_augment)
        precision = str(self.dtype).removeprefix("torch.")
        return Hyperparameters(model, steps, batch, options.rate or defaults.rate, augment, precision)

    def build_result_skeleton(self) -> xr.Dataset:
        """Return the coordinates and attributes that identify this result, without training."""
        return xr.Dataset(
            coords={"attention": list(self.options.attention), "seed": list(self.options.seeds)},
            attrs=asdict(self.hyperparameters) | {"data": self.examples.name, "experiment": self.cache_key},
        )

    def run(self) -> xr.Dataset:
        """Train the runs that are not cached, and return all metrics by `attention` and `seed`."""
        attention, seeds, settings = self.options.attention, self.options.seeds, self.hyperparameters
        note = f" (built in; use {format_option('data')} for real data)" if self.examples.builtin else ""
        sizes = ", ".join(f"{size:,} {split_name}" for split_name, size in self.split_sizes.items())
        logger.info(f"Training {settings.model} on {self.examples.name}{note}: {sizes} items")
        logger.info(
            f"{len(attention) * len(seeds)} runs of {settings.steps:,} steps of {settings.batch} items, "
            f"on {self.device} in {settings.precision}; cached runs are reused"
        )
        runs = [[self._collect_metrics(name, seed) for name in attention] for seed in seeds]
        result = self.build_result_skeleton()
        result = result.assign_coords(label=self.examples.label_names, step=self.validation_steps)
        for metric, dims in METRICS.items():
            values = [[run[metric] for run in seed_runs] for seed_runs in runs]
            result[metric] = ("attention", "seed", *dims), np.swapaxes(values, 0, 1)
        result["accuracy"] = result["label_accuracy"].mean("label")
        result["parameters"] = result["parameters"].isel(seed=0, drop=True)
        return result.assign_attrs(
            {f"{split_name}_items": size for split_name, size in self.split_sizes.items()},
            builtin=int(self.examples.builtin),
            sites=" ".join(self.options.sites),
            device=self.device.type,
            config=json.dumps(self.options.as_json()),
            versions=json.dumps({name: version(name) for name in LIBRARIES}),
        )

    def _collect_metrics(self, attention: str, seed: int) -> cache.Arrays:
        """Load or train the run of the module `attention`, log its accuracy, and return its `METRICS`."""
        run = self.load_or_train(attention, seed)
        accuracy = run["label_accuracy"].mean()
        logger.info(f"  seed {seed}, {attention}: {accuracy:.2%} in {run['seconds']:.0f} s")
        if run["best_step"] == 0:
            logger.info(f"    The validation loss never decreased; try a lower {format_option('rate')}")
        return {metric: run[metric] for metric in METRICS}

    def load_or_train(self, attention: str, seed: int) -> cache.Arrays:
        """Return the `METRICS` and weights, by name, of the module `attention`, trained unless cached."""
        key = build_cache_key("module_training", comparison=self.cache_key, attention=attention, seed=seed)
        return run_cached_training("trainings", key, partial(self._train, attention, seed))

    def build_backbone(self, attention: str, seed: int) -> Backbone:
        """Return the network trained with the module `attention` and `seed`, with its front end."""
        if self.hyperparameters.model == "mlp":
            raise InputError("mlp has no feature maps, so it cannot be a backbone")
        network, run = self._build_network(attention, seed), self.load_or_train(attention, seed)
        load_state_arrays(network, {name: run[name] for name in run if name not in METRICS})
        split, corpus = self.splits[seed], self.examples.corpus
        if corpus is not None:
            record_training_items(network, corpus, corpus.items.take(np.r_[split.train, split.validation]))
        frontend = self.examples.build_frontend(split.train)
        return Backbone(network, frontend, name=f"{self.hyperparameters.model}, {attention}")

    def _build_network(self, attention: str, seed: int) -> nn.Module:
        """Build the untrained network with the module named `attention`, initialized from `seed`."""
        model, class_count = self.hyperparameters.model, sum(self.examples.class_counts)
        sites, wrap = self.options.sites, self.examples.wraps_edges
        return build_network(model, attention, self.input_shape, class_count, seed, sites=sites, wrap=wrap)

    def _train(self, attention: str, seed: int, checkpoint: Checkpoint) -> cache.Arrays:
        """Train the module `attention`, resuming from `checkpoint`; return `METRICS` and the best weights."""
        examples, settings, split = self.examples, self.hyperparameters, self.splits[seed]
        network, frontend = self._build_network(attention, seed), examples.build_frontend(split.train)
        labels, rng = torch.from_numpy(examples.labels).to(self.device), np.random.default_rng(seed)

        @torch.no_grad()
        def evaluate_rows(rows: np.ndarray) -> tuple[float, np.ndarray]:
            """Return the loss and each label column's accuracy on the examples at the indices `rows`."""
            batches = np.array_split(rows, max(len(rows) // (4 * settings.batch), 1))
            inputs = (frontend(examples.get_stimuli(batch)) for batch in batches)
            with use_eval_mode(network), enforce_strict_arithmetic():
                logits = torch.cat([classifier.compute_logits(network, x, self.dtype) for x in inputs])
            predictions = torch.column_stack([x.argmax(1) for x in logits.split(examples.class_counts, 1)])
            loss = classifier.compute_classification_loss(logits, labels[rows], examples.class_counts)
            return loss.item(), (predictions == labels[rows]).cpu().numpy().mean(0)

        def compute_validation_metrics() -> list[float]:
            """Return [loss, mean accuracy] on the validation items."""
            loss, accuracy = evaluate_rows(split.validation)
            return [loss, accuracy.mean()]

        batch_indices = classifier.sample_batch_indices(len(split.train), settings.steps, settings.batch, rng)
        with use_seed(seed, self.device):
            history = classifier.train_classifier(
                network,
                lambda rows: frontend(examples.get_stimuli(rows, settings.augment, rng)),
                labels,
                examples.class_counts,
                split.train[batch_indices],
                dtype=self.dtype,
                learning_rate=settings.rate,
                name=f"{settings.model}, {attention}, seed {seed}",
                checkpoint=checkpoint,
                rng=rng,
                validate=compute_validation_metrics,
            )
        losses, accuracies = np.transpose(history.validations)
        metrics = {
            "seconds": history.seconds,
            "label_accuracy": evaluate_rows(split.test)[1],
            "validation_loss": losses,
            "validation_accuracy": accuracies,
            "best_step": self.validation_steps[np.nanargmin(losses)],
            "parameters": count_parameters(network),
        }
        return get_state_arrays(network) | {name: np.asarray(value) for name, value in metrics.items()}


@expand_options_signature(NetworkOptions)
def trained_backbone(options: NetworkOptions) -> Backbone:
    """Return one network that `compare_training` trains with these options, training it unless it is cached.

    Returns:
        The network, frozen, with its preprocessing: for Grad-CAM, recording or a sweep.

    Examples:
        >>> options = {"data": "gratings", "model": "swin", "size": 16, "fit_items": 3, "epochs": 1}
        >>> trained_backbone("none", seed=0, **options, quiet=True).name
        'swin, none'
    """
    if options.attention is None:
        raise InputError(f"{format_option('attention')} is required: a module's name, or {BASELINE!r}")
    common_options = {name: value for name, value in vars(options).items() if name != "seed"}
    comparison = TrainingComparison(TrainingOptions(**common_options, seeds=options.seed))
    return comparison.build_backbone(options.attention, options.seed)
