"""Each command's options, declared as `fields.py` describes. They validate quickly, importing no torch."""

from bioattn.experiments.config import common
from bioattn.experiments.config.signatures import SignatureOptions
from bioattn.experiments.config.sweep import SweepOptions
from bioattn.experiments.config.training import TrainingOptions

COMMANDS = {
    "sweep": SweepOptions,
    "signatures": SignatureOptions,
    "tuning": common.TuningOptions,
    "pretrain": common.PretrainOptions,
    "train": TrainingOptions,
    "figures": common.FigureOptions,
    "export": common.ExportOptions,
    "data": common.DataOptions,
}
"""The options class of each command. Its docstring is the command's help."""
