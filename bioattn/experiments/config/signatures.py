"""The options of `bioattn signatures`."""

import os
from typing import Any

from bioattn._core.errors import InputError, format_option
from bioattn._core.registry import SIGNATURES
from bioattn.experiments.config.fields import MultiValue, get_option_specs, option
from bioattn.experiments.config.sweep import MechanismOptions, SweepOptions, check_component_names
from bioattn.experiments.config.toml import resolve_path


class SignatureOptions(MechanismOptions):
    """Test mechanisms in the classic experiments on attention, against neural and behavioural results."""

    layers: MultiValue[str] = option(("middle", "late", "together"), "L")
    """Depths from 1, or names. all is each layer in turn, together is all at once, and 10+13 is those two at
    once. middle is the layer halfway, and late the one a sixth from the end."""
    trials: int | None = option(None, "N", minimum=4)
    """Trials per cued category in the task that chooses β. A signature presents a quarter as many targets in
    each condition. By default, the preset's."""
    only: MultiValue[Any] = option((), "NAME", help_names=[SIGNATURES])
    """The signatures to measure: {}, or your own as module:name or, in Python, as a Signature. By default,
    all built-in ones for the modality."""
    scenes: str | os.PathLike[str] | None = option(None, "DIR", resolver=resolve_path)
    """For masking: a directory of natural sounds, the listeners' sixth masker. By default, it is omitted."""
    matched_modulation: float = option(0.26, "M", minimum=0, maximum=100)
    """Each signature is also measured at the β where attended ÷ ignored − 1 has this value, which doubles the
    time; 0 skips that. The default is macaque V4's."""

    def finalize(self) -> None:
        """Also validate the signature names in `only`, and the options `scenes` and `betas`."""
        super().finalize()
        check_component_names("signature", self.only, SIGNATURES)
        if self.scenes and (self.modality != "audio" or (self.only and "masking" not in self.only)):
            raise InputError(f"{format_option('scenes')} is for the signature masking, in audio")
        if self.betas and not any(self.betas):
            raise InputError(f"{format_option('betas')} needs a value other than 0, which is no attention")

    def build_sweep_options(self, task: str, display: str) -> SweepOptions:
        """Build the options of the sweep that chooses each β, in the named `task` and `display`."""
        values = {name: getattr(self, name) for name in get_option_specs(MechanismOptions)}
        values["device"] = self.first_device  # the signatures are then recorded in the same process
        return SweepOptions(**values, task=task, display=display)
