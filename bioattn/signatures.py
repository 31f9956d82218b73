"""The public API for writing a signature: an attention experiment whose outcome in brains is known."""

from bioattn.experiments.signatures.base import Curve as Curve
from bioattn.experiments.signatures.base import Signature as Signature
from bioattn.experiments.signatures.context import Setup as Setup
from bioattn.experiments.signatures.jackknife import Interval as Interval
from bioattn.experiments.signatures.jackknife import groupings as groupings
from bioattn.experiments.signatures.jackknife import jackknife as jackknife
from bioattn.experiments.signatures.reference_values import published_values as published_values
from bioattn.experiments.signatures.verdicts import DoesNotApply as DoesNotApply
from bioattn.experiments.signatures.verdicts import Value as Value
