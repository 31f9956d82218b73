"""`Backbone`: a frozen network with its front end and its ordered sites."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor, nn

from bioattn._core.cache_keys import build_portable_key, hash_values
from bioattn._core.errors import InputError
from bioattn._core.precision import enforce_strict_arithmetic
from bioattn._core.validation import as_list, validate_integer
from bioattn.models.code_hash import CodeHash, hash_code
from bioattn.models.frontend_inference import preprocess_stimuli, resolve_frontend
from bioattn.models.frontends import Frontend, make_probe_batches
from bioattn.models.sites import Site
from bioattn.models.tracing import hooks
from bioattn.models.tracing.graph_hash import hash_weight_sample, record_call_trace, to_byte_array
from bioattn.models.tracing.hooks import Edit
from bioattn.models.tracing.site_discovery import trace_model_graph
from bioattn.models.tracing.site_selection import SiteNames, assign_axes, resolve_layer, select_sites
from bioattn.models.tracing.validation import build_forward_error, unwrap_model, validate_wrapping
from bioattn.paradigms.paradigm import Paradigm
from bioattn.paradigms.readouts import Readout
from bioattn.paradigms.value_range import check_stimulus_scale

Stimuli = np.ndarray | Sequence[np.ndarray] | xr.DataArray
Layers = int | str | Sequence[int | str]
Outputs = dict[str, Tensor]
"""The inputs of the readouts, each (item, unit): `features` and, for images, `map`."""


class BackboneHashes(NamedTuple):
    """Two hashes of a backbone's weights, calls, front end and sites."""

    local_hash: str
    """Also covers the modules' bytecode and settings, which vary with Python and library versions."""
    portable_key: str  # the same on any machine


class JointlyTrained(Protocol):
    """The gains and readouts that `train_together` trained with a backbone."""

    gains: Any
    """The attention package's `Gains`, or None for a baseline."""
    baseline: "Backbone | None"
    speakers: list[str]
    words: list[str]
    seconds: float

    def find_readout(self, paradigm: Paradigm, cue: str) -> Readout | None:
        """Return the readout trained for `paradigm`'s task and the category `cue`, or None if none was."""

    def get_word_readout(self, choices: Sequence[str], /) -> Readout:
        """Return the readout that chooses among `choices`, a subset of the training words."""


class Backbone:
    """Wrap any `nn.Module`, without modifying it.

    The model is validated on probe batches. It must give the same output with and without interception,
    and each item's activity must be independent of the rest of the batch.

    Args:
        model: Takes one batch of `frontend`'s output.
        frontend: `Pixels`, `LogMel` or `Waveform`. Optional only for a timm model, whose configuration
            specifies it.
        sites: The modules whose outputs attention modulates, as paths or as {name: path}. `relu#2` is a
            module's second call, and `relu#*` makes a site of each call. By default, a transformer's blocks
            or a convolutional network's rectifiers.
        features: The module whose output the readouts receive. By default, the classifier's input or, if
            there is none, the model's output. `output[key]` selects one of several. A sequence is averaged.
        last_map: The module from whose output position is decoded. By default, the deepest site.
        channel_axis: The channel axis of every site. By default, inferred from the preceding layers.
        patches: (rows, columns), if a transformer's last tokens form such a grid in row-major order.
            Attention can then vary over the grid. By default, tokens have no positions.
        name: The label in results and figures. By default, the name of the model's class.
        revision: The version of the weights, such as a commit hash on the Hub, which results record.
            By default, "".

    Examples:
        >>> from bioattn import Pixels
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 14 * 14, 2))
        >>> Backbone(model, Pixels(16)).describe()[["layer", "maps", "extent"]].values.tolist()
        [['relu1', 8, (14, 14)]]
    """

    def __init__(
        self,
        model: nn.Module,
        frontend: Frontend | None = None,
        *,
        sites: SiteNames | None = None,
        features: str | None = None,
        last_map: str | None = None,
        channel_axis: int | None = None,
        patches: tuple[int, int] | None = None,
        name: str | None = None,
        revision: str = "",
    ) -> None:
        self.model = model = unwrap_model(model)
        self.name, self.revision = name or type(model).__name__, revision
        self.frontend = resolve_frontend(model, self.name, frontend)
        self.prepared: dict[str, Any] = {}
        """The most recent executor for this backbone, by cache key. Copies and pickles omit it."""
        self.trained: JointlyTrained | None = None
        """The gains and readouts that were trained jointly with the model, if any."""
        grid = [validate_integer("patches", size, 1) for size in as_list(patches)]
        if len(grid) not in (0, 2):
            raise InputError(f"patches must be (rows, columns); got {patches!r}")
        self._site_options: dict[str, Any] = {"sites": sites, "features": features, "last_map": last_map}
        self._site_options |= {"channel_axis": channel_axis, "patches": grid}

        probes, larger_probes = make_probe_batches(self.frontend)
        inputs, larger_inputs = self.preprocess(probes), self.preprocess(larger_probes)
        try:
            self._graph = trace_model_graph(model, inputs.clone(), larger_inputs.clone())
        except Exception as error:  # the user's forward can raise anything
            raise build_forward_error(model, self.name, larger_inputs, error) from error
        selection = select_sites(self._graph, self.name, sites, features, last_map, channel_axis)
        selected, self.features, self.last_map = selection
        self.sites = [assign_axes(self._graph, site, self.frontend.axes, grid) for site in selected]
        with enforce_strict_arithmetic():
            validate_wrapping(model, self.name, self._list_used_sites(), inputs, larger_inputs)
            self._mark_unread_patches(self.preprocess(probes[:1]))

    def __repr__(self) -> str:
        return f"<Backbone {self.name}: {len(self.sites)} sites, {self.frontend}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"prepared": {}}

    def __call__(self, stimuli: Tensor | Stimuli) -> Any:
        """Return the model's output in eval mode. Arrays are preprocessed, and a tensor is passed as is."""
        if not isinstance(stimuli, Tensor):
            check_stimulus_scale(np.asarray(stimuli), self.frontend.form)
        with hooks.use_eval_mode(self.model):
            return self.model(self.as_input(stimuli).clone())

    def changed(
        self,
        *,
        model: nn.Module | None = None,
        frontend: Frontend | None = None,
        sites: SiteNames | None = None,
        name: str | None = None,
    ) -> "Backbone":
        """Build a backbone with the same arguments as this one, except for those passed here.

        Args:
            model: Another network with the same layers, such as a trained copy.
            frontend: Another front end.
            sites: Other sites, as for `Backbone`.
            name: Another name.

        Returns:
            The new backbone.
        """
        options = self._site_options if sites is None else self._site_options | {"sites": sites}
        model = self.model if model is None else model
        frontend, name = frontend or self.frontend, name or self.name
        return Backbone(model, frontend, name=name, revision=self.revision, **options)

    def as_input(self, stimuli: Tensor | Stimuli) -> Tensor:
        """Preprocess stimuli, unless they are already a tensor.

        Args:
            stimuli: Images (item, row, column, RGB) from 0 to 255, sounds (item, sample), or a
                preprocessed tensor.

        Returns:
            The model's input.
        """
        return stimuli if isinstance(stimuli, Tensor) else self.preprocess(stimuli)

    def preprocess(self, stimuli: Stimuli) -> Tensor:
        """Apply the front end to stimuli.

        Args:
            stimuli: Images (item, row, column, RGB) from 0 to 255, or sounds (item, sample).

        Returns:
            The model's input, on its device and in its dtype.
        """
        return preprocess_stimuli(self.model, self.frontend, np.asarray(stimuli))

    @property
    def output_names(self) -> tuple[str, ...]:
        """The keys of `outputs`, which are the possible inputs of a readout."""
        return self.frontend.output_names

    @property
    def feature_count(self) -> int:
        """The length of one item's feature vector."""
        return self.features.channels if self.features.is_sequence else math.prod(self.features.shape)

    @property
    def macs(self) -> int:
        """Multiply-accumulates per item in the convolutions and dense layers."""
        return self._graph.macs

    @property
    def widest(self) -> int:
        """The number of units per item in the largest tensor of a forward pass."""
        return max(math.prod(site.shape) for site in self._graph.candidates.values())

    def describe(self) -> pd.DataFrame:
        """Tabulate the sites.

        Returns:
            One row per site, indexed by depth: its name (`layer`), its number of channels (`maps`), their
            `extent`, and the fraction of the multiply-accumulates that precede it (`work_before`).
        """
        total_macs = max(self.macs, 1)
        rows = [(site.name, site.channels, site.extent, site.macs_before / total_macs) for site in self.sites]
        depths = pd.RangeIndex(1, len(rows) + 1, name="depth")
        return pd.DataFrame(rows, depths, ["layer", "maps", "extent", "work_before"])

    def site(self, layer: int | str) -> Site:
        """Look up exactly one site.

        Args:
            layer: The site's name, or its depth counted from 1.

        Returns:
            The site.
        """
        sites = self._resolve_layer(str(layer))
        if len(sites) > 1:
            raise InputError(f"layer must be one site, such as {sites[0].name}; {layer} matches {len(sites)}")
        return sites[0]

    def site_set(self, layer: Layers) -> list[Site]:
        """Look up a non-empty set of sites, to be attended simultaneously.

        Args:
            layer: A name or depth; several, in a list or joined by +; `area#*` for every call of a module;
                or "together" or "all" for every site.

        Returns:
            At least one site, in order of depth.
        """
        if not as_list(layer):
            raise InputError(f"layer must name at least one layer; got {layer!r}")
        return self.find_sites(layer)

    def find_sites(self, layers: Layers | None) -> list[Site]:
        """Look up any number of sites.

        Args:
            layers: As for `site_set`, or None for every site.

        Returns:
            The sites, in order of depth.
        """
        names = [name for layer in as_list(layers) for name in str(layer).split("+")]
        if layers is None or names in (["all"], ["together"]):
            return self.sites
        selected = {site for name in names for site in self._resolve_layer(name)}
        return [site for site in self.sites if site in selected]

    def depth(self, site: Site) -> int:
        """Return the depth of a site.

        Args:
            site: One of `sites`.

        Returns:
            Its index in `sites`, counted from 1.
        """
        return self.sites.index(site) + 1

    def check_reach(self, sites: Sequence[Site], *, gradients: bool) -> None:
        """Raise an InputError unless the features are computed from each of `sites`.

        Args:
            sites: The sites to check.
            gradients: Whether each site must also receive a gradient from the features.
        """
        for site in sites:
            if not self._graph.paths.has_path(site, self.features):
                raise InputError(
                    f"{self.name} does not compute its features, {self.features.name}, from {site.name}; "
                    "choose another layer, or name other features with Backbone(features=...)"
                )
            if gradients and not self._graph.gradient_paths.has_path(site, self.features):
                raise InputError(
                    f"no gradient reaches {site.name}, because {self.name} detaches its activity or "
                    "converts it from a tensor; remove that operation, or choose a later layer"
                )

    def editing(self, edits: Mapping[str, Edit]) -> AbstractContextManager[None]:
        """Edit the model's activity within a `with` block. `bioattn.attend` uses this to apply attention.

        Args:
            edits: By a site's `point`, a function that maps its activity, with the item axis first, to the
                activity that replaces it.

        Returns:
            The context manager.
        """
        candidates = self._graph.candidates.values()
        sites = {key: site for site in candidates for key in (site.point, hooks.get_input_point(site.point))}
        adapted_edits = {point: sites[point].adapt_edit(edit) for point, edit in edits.items()}
        return hooks.intercept_forward(self.model, adapted_edits)

    def outputs(self, inputs: Tensor, edits: Mapping[str, Edit]) -> Outputs:
        """Run one eager forward pass in the model's current mode, and return the inputs of the readouts.

        Args:
            inputs: A preprocessed batch.
            edits: As for `editing`.

        Returns:
            For each of `output_names`, (item, unit) in float32.
        """
        outputs: Outputs = {}
        edits = dict(edits)

        def add_output(name: str, site: Site, reduce: Edit) -> None:
            """Extend the edit at `site` to store `reduce(activity)`, flattened, as `outputs[name]`."""
            edit = edits.get(site.point, lambda activity: activity)

            def record_output(activity: Tensor) -> Tensor:
                activity = edit(activity)
                outputs[name] = reduce(activity).unsqueeze(-1).flatten(1)
                return activity

            edits[site.point] = record_output

        if "map" in self.output_names:
            add_output("map", self.last_map, lambda maps: maps.float().abs().mean(self.last_map.channel_axis))
        reduce: Edit = self.features.mean if self.features.is_sequence else lambda x: x.float().clone()
        add_output("features", self.features, reduce)
        with self.editing(edits):
            self.model(inputs.clone(memory_format=torch.contiguous_format))  # it may overwrite its input
        return outputs

    def digest(self) -> str:
        """Hash the whole backbone, for cache keys.

        Returns:
            A hash of its weights, calls, front end, sites, code and attributes.
        """
        return hash_values(self.digests().local_hash, self.hash_state().cache_key)

    def hash_state(self) -> CodeHash:
        """Hash the code and attributes of the model and the front end. `digests` covers the weights.

        Returns:
            The hash, which also records whether any of the code is the user's.
        """
        tensors = (*self.model.named_parameters(), *self.model.named_buffers())
        tensor_names = {id(tensor): name for name, tensor in tensors}
        run_probe = torch.no_grad()(lambda: self(self.preprocess(make_probe_batches(self.frontend)[0])))
        return hash_code([self.model, self.frontend], tensor_names, run_probe)

    def digests(self) -> BackboneHashes:
        """Hash the weights, calls, front end and sites.

        Returns:
            A hash for this machine, and a portable key that omits the code that a pass does not run.
        """
        self.refuse_attention()
        probes, _ = make_probe_batches(self.frontend)
        # Trace again, since hooks may have been added or layers replaced.
        trace = record_call_trace(self.model, self.preprocess(probes))
        if (trace_hash := trace.hash_with_modules()) != self._graph.trace_hash:
            self._refresh_graph()
        # Fields identify a built-in front end on any machine. A user's subclass is identified by its output.
        is_built_in = type(self.frontend).__module__.startswith("bioattn.")
        portable_key = build_portable_key(
            weights=[to_byte_array(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())],
            calls=trace.hash_calls(),
            frontend=[type(self.frontend).__name__, asdict(self.frontend)],
            frontend_output=None if is_built_in else to_byte_array(self.preprocess(probes)),
            sites=[[site.point, site.channel_axis, *site.patches] for site in self._list_used_sites()],
        )
        return BackboneHashes(hash_values(portable_key, trace_hash), portable_key)

    def fingerprint(self) -> str:
        """Hash a sample of the weights, which takes about a millisecond.

        Returns:
            A hash that is sufficient to distinguish two training runs.
        """
        return hash_weight_sample(self.model)

    def refuse_attention(self) -> None:
        """Raise an InputError inside `attend`, where a result would be cached as if it were unattended."""
        if hooks.is_intercepted(self.model):
            raise InputError(
                "inside attend, you can only call the backbone, record or grad_cam; measure and fit outside "
                "the block (measure_responses takes a layer to attend)"
            )

    @torch.no_grad()
    def _mark_unread_patches(self, inputs: Tensor) -> None:
        """Clear `patches_reach_features` of the last sites, where patch gains on `inputs` have no effect."""
        for index, site in reversed(list(enumerate(self.sites))):
            if not site.patches or not self._graph.paths.has_path(site, self.features):
                continue
            ramp = torch.linspace(-1, 1, math.prod(site.grid) * site.channels).view(1, -1, *site.grid)
            f = site.expand_to_extent(ramp).movedim(1, site.channel_axis).to(inputs)
            # Both passes apply a gain, so that their memory layouts and their rounding are the same.
            with hooks.use_eval_mode(self.model):
                baseline, edited = (self.outputs(inputs, {site.point: (1 + beta * f).mul}) for beta in (0, 1))
            if not torch.equal(baseline["features"], edited["features"]):
                return
            self.sites[index] = replace(site, patches_reach_features=False)

    def _resolve_layer(self, layer: str) -> list[Site]:
        """Return the one site that `layer` names or numbers, or each site that its `#*` wildcard covers."""
        has_named_sites = self._site_options["sites"] is not None
        return resolve_layer(self._graph, layer, self.sites, self.features, has_named_sites)

    def _list_used_sites(self) -> list[Site]:
        """List every site that a readout reads or that attention can modulate."""
        return [self.features, self.last_map, *self.sites]

    def _refresh_graph(self) -> None:
        """Trace and validate a model that was modified after wrapping. Its sites must be unchanged."""
        rewrapped = self.changed()
        old, new = ([(site.point, site.shape) for site in x._list_used_sites()] for x in (self, rewrapped))
        if old != new:
            raise InputError(f"the layers of {self.name} have changed since it was wrapped; wrap it again")
        self._graph = rewrapped._graph
