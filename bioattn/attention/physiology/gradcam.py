"""Grad-CAM (Selvaraju et al., 2017), which localizes the evidence for one output within a layer."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from bioattn._core.errors import InputError
from bioattn.attention.physiology.stimuli import validate_stimulus_batch
from bioattn.corpora.discovery.imagenet import read_english_names
from bioattn.corpora.labels import resolve_category
from bioattn.models.backbone import Backbone, Stimuli
from bioattn.models.engine.eager_executor import duplicate_single_item
from bioattn.models.loading import Model, load_backbone
from bioattn.models.sites import Site
from bioattn.models.tracing.output_tensors import find_tensors
from bioattn.paradigms.trials import Trials

BATCH_SIZE = 8
Target = int | str | Sequence[int] | Sequence[str] | np.ndarray


def grad_cam(
    backbone: Model, stimuli: Tensor | Stimuli | Trials, target: Target, layer: int | str | None = None
) -> xr.DataArray:
    """Compute Grad-CAM maps, which show where in a layer the evidence for one of the model's outputs lies.

    Inside `attend`, the maps are those of the attended network, read after any attention at `layer`.

    Args:
        backbone: A `Backbone` or its name.
        stimuli: Arrays as from `sample_trials` or `make_stimuli`, `Trials`, or a preprocessed tensor.
        target: An output's index or, with 1000 outputs, an ImageNet name; one for all stimuli, or one each.
        layer: A depth from 1, or a name; by default the deepest.

    Returns:
        (stimulus, row, column) maps, which are not rescaled.

    Examples:
        >>> import bioattn
        >>> network = bioattn.load_backbone("audio-cnn", "voices", untrained=True)
        >>> grad_cam(network, bioattn.sample_trials(network, "voices", 2), target=0).dims
        ('stimulus', 'row', 'column')
    """
    backbone = load_backbone(backbone)
    site, *other_sites = backbone.sites[-1:] if layer is None else backbone.site_set(layer)
    if other_sites:
        raise InputError(f"Grad-CAM takes one layer at a time; got layer={layer!r}")
    if len(site.extent) != 2:
        raise InputError(f"Grad-CAM needs maps with rows and columns, but {site.name} has shape {site.shape}")
    stimuli = stimuli.render() if isinstance(stimuli, Trials) else stimuli
    stimuli = stimuli if isinstance(stimuli, Tensor) else validate_stimulus_batch(stimuli, backbone)
    if not len(stimuli):
        raise InputError("Grad-CAM needs at least one stimulus; got none")
    backbone.check_reach([site], gradients=True)
    inputs = backbone.as_input(stimuli)
    rows = torch.from_numpy(duplicate_single_item(np.arange(len(inputs))))
    with torch.no_grad():
        class_count = _compute_class_scores(backbone, inputs[rows[:2]]).shape[1]
    targets = _resolve_targets(target, class_count, len(inputs))
    batches = rows.tensor_split(math.ceil(len(rows) / BATCH_SIZE))
    maps = torch.cat([_compute_maps(backbone, site, inputs[batch], targets[batch]) for batch in batches])
    return xr.DataArray(
        maps[: len(inputs)].to("cpu", torch.float32).numpy(),
        coords={"target": ("stimulus", targets.numpy())},
        dims=("stimulus", "row", "column"),
        name="grad_cam",
        attrs={"model": backbone.name, "layer": site.name, "depth": backbone.depth(site)},
    )


def _compute_maps(backbone: Backbone, site: Site, inputs: Tensor, targets: Tensor) -> Tensor:
    """Return (item, row, column) Grad-CAM maps at `site`, for each item's class index in `targets`."""
    # ReLU(Σₖ αₖAₖ), where αₖ is the target's mean gradient over map Aₖ.
    activities = []

    def track_activity(activity: Tensor) -> Tensor:
        activities.append(activity.detach().requires_grad_())
        return activities[-1].clone()  # the next operation may be in place

    with torch.enable_grad(), backbone.editing({site.point: track_activity}):
        scores = _compute_class_scores(backbone, inputs)[torch.arange(len(inputs)), targets]
        (gradient,) = torch.autograd.grad(scores.sum(), activities[-1])
    weights = gradient.movedim(site.channel_axis, 1).mean((2, 3), keepdim=True)
    return (weights * activities[-1].detach().movedim(site.channel_axis, 1)).sum(1).relu()


def _compute_class_scores(backbone: Backbone, inputs: Tensor) -> Tensor:
    """Run the model, and return its (item, class) output: the one named `logits`, or the only 2-D one."""
    outputs = {path: tensor for path, tensor in find_tensors(backbone(inputs)).items() if tensor.ndim == 2}
    if ("logits",) in outputs:
        return outputs["logits",]
    if len(outputs) != 1:
        raise InputError(
            f"Grad-CAM needs a score for each class; {backbone.name} must return those alone, or as `logits`"
        )
    return next(iter(outputs.values()))


def _resolve_targets(target: Target, class_count: int, stimulus_count: int) -> Tensor:
    """Convert `target`, class indices or ImageNet names, to a validated class index per stimulus."""
    targets = np.asarray(target)
    if targets.shape not in ((), (stimulus_count,)):
        raise InputError(f"pass one target, or one for each of {stimulus_count} stimuli; got {targets.size}")
    if targets.dtype.kind in "UO" and class_count == 1000:
        from timm.data import ImageNetInfo

        wnids = ImageNetInfo().label_names()
        labels = read_english_names(wnids)
        matches = [resolve_category(str(name), wnids, labels, "target") for name in targets.flat]
        targets = np.array([wnids.index(wnid) for wnid in matches])
    if targets.dtype.kind not in "iu" or targets.min() < 0 or targets.max() >= class_count:
        raise InputError(f"target must be an output index from 0 to {class_count - 1}; got {target!r}")
    return torch.tensor(np.broadcast_to(targets, stimulus_count), dtype=torch.long)
