"""A notebook widget that shows the effect of attention for a chosen stimulus, cue, layer and β."""

import io
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import soundfile
import xarray as xr
from matplotlib.axes import Axes
from scipy.special import expit, softmax

from bioattn._core.errors import InputError
from bioattn.attention.mechanisms.rules import Multiplicative
from bioattn.attention.mechanisms.source import can_reach_features
from bioattn.attention.observer import Observer
from bioattn.attention.physiology.attention_context import compute_patterns
from bioattn.attention.physiology.stimuli import sample_target_trials
from bioattn.attention.tuning import compute_gain
from bioattn.models.backbone import Backbone
from bioattn.models.frontends import Waveform
from bioattn.models.leakage import check_training_leakage
from bioattn.plots.figure import PaperFigure, escape_text, prepare_axes
from bioattn.plots.style import GREY, Reference, get_mechanism_style

if TYPE_CHECKING:
    from ipywidgets import Widget

STIMULUS_COUNT, _MAP_COUNT = 12, 4
MAX_PREFITTED_CUES = 24  # Their readouts are fitted in advance, so that selecting them has no delay.
EXPLANATION = (
    "From the left: what the network is given; what attention does to each unit of the layer, sorted; the "
    "feature maps that this changes most; and the readout's answer, without and with attention."
)


def explore(observer: Observer, *, layer: int | str | None = None, largest_beta: float = 2.0) -> "Widget":
    """Make a notebook widget with controls for stimulus, cue, layer and β, on cluttered test trials.

    Selecting a stimulus that lacks the cued category sets the cue to its target. A fitted mechanism is fitted
    at each new cue and layer, which causes a delay.

    Args:
        observer: Its mechanism's cue must be a category, and its maps must have rows and columns.
        layer: The depth or name of the initial layer; by default the deepest.
        largest_beta: The maximum of the slider; 2 by default.

    Returns:
        The widget, which a notebook displays.
    """
    if not isinstance(observer, Observer):
        raise InputError("explore takes an Observer, as in explore(Observer(backbone, corpus))")
    try:
        import ipywidgets as widgets
    except ImportError as error:
        raise InputError("the explorer needs ipywidgets: pip install ipywidgets") from error

    backbone, corpus, paradigm = observer.backbone, observer.corpus, observer.paradigm
    mechanism, rule, frontend = observer.mechanism, observer.mechanism.rule, backbone.frontend
    check_training_leakage(backbone.model, backbone.name, corpus)
    targets = np.resize(corpus.categories, STIMULUS_COUNT).tolist()
    trials = sample_target_trials(paradigm.renderer, targets, paradigm.display, observer.seed)
    stimuli, categories = trials.render(), trials.labels("category").tolist()
    figure = ResponseFigure(backbone, paradigm.question, mechanism.name, isinstance(rule, Multiplicative))
    usable_sites = [site for site in backbone.sites if can_reach_features(mechanism.sources, [site])]
    sites = (usable_sites or backbone.sites)[-1:] if layer is None else backbone.site_set(layer)
    initial_layer = "together" if layer == "together" else "+".join(site.name for site in sites)
    layers = {site.name: f"{depth}: {site.name}" for depth, site in enumerate(backbone.sites, 1)}
    layers |= {initial_layer: layers.get(initial_layer, initial_layer), "together": "all together"}
    cue_options = [(corpus.label(category), category) for category in corpus.categories]
    layer_options = [(label, name) for name, label in layers.items()]
    initial_beta, beta_step = min(largest_beta, 1.0 if mechanism.is_fitted else 0.5), largest_beta / 40
    controls = {
        "stimulus": widgets.Dropdown(options=[(label, index) for index, label in enumerate(trials.captions)]),
        "cue": widgets.Dropdown(options=cue_options, value=categories[0][0]),
        "layer": widgets.Dropdown(options=layer_options, value=initial_layer),
        "β": widgets.FloatSlider(initial_beta, max=largest_beta, step=beta_step, continuous_update=False),
    }
    image, status = widgets.Image(format="png", layout={"max_width": "100%"}), widgets.Label()
    player = widgets.Audio(format="wav", autoplay=False, loop=False)

    @lru_cache(32)
    def compute_response(index: int, cue: str, layer: str, beta: float) -> xr.Dataset:
        return observer.respond(stimuli[index : index + 1], cue, layer, beta).isel(stimulus=0)

    def update_outputs() -> None:
        """Redraw the image, and refresh any audio, for the current values of the controls."""
        index, cue, layer, beta = (control.value for control in controls.values())
        *_, f = compute_patterns(observer, cue, layer).values()
        gains = compute_gain(rule.compute_slope(f), beta) if isinstance(rule, Multiplicative) else beta * f
        responses = [compute_response(index, cue, layer, strength) for strength in (0.0, beta)]
        note = "" if cue in categories[index] else " (absent)"
        caption = f"{trials.captions[index]}\nCue: {corpus.label(cue)}{note}, β = {beta:g}"
        layer_count = len(backbone.site_set(layer))
        image.value = figure.render_png(stimuli[index], gains.numpy(), responses, caption, layer_count)
        if isinstance(frontend, Waveform):
            soundfile.write(buffer := io.BytesIO(), stimuli[index], frontend.rate, format="WAV")
            player.value = buffer.getvalue()

    def handle_change(change: Any) -> None:
        """Update the outputs after a traitlets `change` of a control, and show progress or the error."""
        if change.owner is controls["stimulus"] and controls["cue"].value not in categories[change.new]:
            controls["cue"].value = categories[change.new][0]  # triggers this callback again
            return
        # A notebook hides exceptions in callbacks, so the status label reports that the image is stale.
        status.value = "Working…"
        try:
            update_outputs()
        except KeyboardInterrupt:
            status.value = "Stopped, so the picture is out of date. Change any control to continue."
            raise
        except Exception as error:
            status.value = f"The picture is out of date: {error}"
            raise
        status.value = ""

    class Explorer(widgets.VBox):
        def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
            """Add a static image, for readers of a saved notebook."""
            static = {"image/png": bytes(image.value), "text/plain": "Explorer"}
            return super()._repr_mimebundle_(**options) | static

    for name, control in controls.items():
        control.description = name
        control.observe(handle_change, "value")
    for cue in corpus.categories[:MAX_PREFITTED_CUES]:
        observer.readouts(cue)
    update_outputs()
    header = widgets.HBox(list(controls.values()), layout={"flex_flow": "row wrap"})
    footer = widgets.HBox([player, status] if isinstance(frontend, Waveform) else [status])
    return Explorer([header, image, widgets.VBox([widgets.HTML(EXPLANATION), footer])])


class ResponseFigure:
    """Four reusable panels at fixed positions, since computing a layout is slower than the forward pass.

    `question` describes the task, and `attention` names the mechanism. If its rule is not a gain
    (`is_multiplicative` is False), βf is drawn instead of the gain.
    """

    def __init__(self, backbone: Backbone, question: str, attention: str, is_multiplicative: bool) -> None:
        if any(len(site.extent) != 2 for site in backbone.sites):
            raise InputError(f"showing responses needs rows and columns, which {backbone.name}'s maps lack")
        self.backbone, self.question, self.is_multiplicative = backbone, question, is_multiplicative
        self.color, self.figure = get_mechanism_style(attention)["color"], PaperFigure(11, 3.4, exact=True)
        self.figure.set_layout_engine("none")
        spans = ((0.005, 0.2), (0.27, 0.16), (0.485, 0.305), (0.845, 0.15))
        self.axes = [prepare_axes(self.figure.add_axes((left, 0.19, width, 0.68))) for left, width in spans]

    def render_png(
        self,
        stimulus: np.ndarray,
        gains: np.ndarray,
        responses: list[xr.Dataset],
        caption: str,
        layer_count: int,
    ) -> bytes:
        """Redraw the panels, with `caption` below the stimulus, and return the figure as PNG.

        `responses` are the unattended and attended outputs of `Observer.respond` for `stimulus`. They and
        `gains` (per unit; βf for an additive rule) are those of the last of `layer_count` attended layers.
        """
        for ax in self.axes:
            for artist in (*ax.images, *ax.lines, *ax.patches):
                artist.remove()
            ax.containers.clear()
            ax.relim()
        stimulus_ax, gain_ax, maps_ax, readout_ax = self.axes
        is_audio, image = stimulus.ndim == 1, self.backbone.frontend.depict(stimulus[None])[0]
        stimulus_ax.imshow(image, cmap="magma", origin="lower" if is_audio else "upper")
        stimulus_ax.set(title="Stimulus", xticks=[], yticks=[])
        stimulus_ax.set_xlabel(escape_text(caption, 40), fontsize=8)

        gain_ax.plot(np.linspace(0, 100, gains.size), np.sort(gains, axis=None), color=self.color)
        gain_ax.axhline(int(self.is_multiplicative), **Reference.BASELINE.style)
        note = f",\nthe last of {layer_count} attended layers" if layer_count > 1 else ""
        gain_ax.set_title(escape_text(f"Attention at {responses[1].attrs['layer']}{note}"))
        gain_ax.set_xticks([0, 50, 100])
        gain_ax.set(xlabel="Units, in order (%)", ylabel="Gain" if self.is_multiplicative else "βf")

        _draw_changed_maps(maps_ax, np.stack([response["activity"] for response in responses]), is_audio)

        choices = responses[1]["choice"].values
        x, to_probability = np.arange(len(choices)), softmax if len(choices) > 1 else expit
        bars = [
            readout_ax.bar(x + offset, to_probability(response["score"].values), 0.4, color=color)
            for response, offset, color in zip(responses, (-0.2, 0.2), (GREY, self.color), strict=True)
        ]
        readout_ax.set_xticks(x, [escape_text(choice, 7) for choice in choices], fontsize=7.5)
        readout_ax.legend(bars, ["without", "with"], frameon=False, fontsize=8, ncols=2, loc="upper center")
        readout_ax.set_title(escape_text(self.question.capitalize()))
        readout_ax.set(ylabel="Probability", ylim=(0, 1.18), yticks=[0, 0.5, 1])
        for ax in self.axes:
            ax.title.set_fontsize(10)
        return self.figure.render(["png"])["png"]


def _draw_changed_maps(ax: Axes, activity: np.ndarray, is_audio: bool) -> None:
    """Draw the most changed maps of (unattended/attended, channel, row, column) `activity`; flip if audio."""
    order = np.argsort((activity[0] - activity[1]).sum((1, 2)))
    channels = np.r_[order[: _MAP_COUNT // 2], order[-_MAP_COUNT // 2 :]]
    tiles = activity[:, channels, :: -1 if is_audio else 1]
    tiles = tiles / np.maximum(abs(tiles).max((0, 2, 3), keepdims=True), 1e-9)
    tiles = np.pad(tiles, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=np.nan)
    mosaic = np.block([list(row) for row in tiles])
    ax.imshow(mosaic, vmin=0, vmax=1, extent=(0, len(channels), 2, 0), aspect="auto")
    ax.set_xticks(np.arange(len(channels)) + 0.5, [f"map {channel}" for channel in channels])
    ax.set_yticks([0.5, 1.5], ["without", "with"], rotation=90, va="center")
    ax.set(title="The two maps most raised, and the two most lowered", ylabel="Attention")
    ax.set_xlabel("Activity over time and frequency" if is_audio else "Activity over the picture")
