"""The base class of signatures."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from numpy.typing import ArrayLike

from bioattn._core.components import Component
from bioattn.experiments.signatures.context import Setup
from bioattn.experiments.signatures.verdicts import Value


@dataclass(frozen=True)
class Curve:
    """A line in a signature's figure.

    Args:
        name: The label in the legend.
        x: The x coordinates of the points.
        y: The y coordinates of the points.
    """

    name: str
    x: ArrayLike
    y: ArrayLike


class Signature(Component):
    """An experiment whose outcome in brains is known. Subclass it and implement `measure`.

    Attributes:
        modality: `vision` or `audio`. By default it runs in both.
        axis_labels: The x and y labels of its curves.
        passes: The approximate number of stimuli that it presents per target, for the runtime estimate; 2 by
            default.

    Examples:
        >>> from bioattn.signatures import groupings, jackknife
        >>> class Enhancement(Signature):
        ...     def measure(self, setup):
        ...         trials, layer = setup.trials(), setup.recorded[-1]
        ...         change = setup.responses(trials)[layer] - setup.responses(trials, attended=False)[layer]
        ...         interval = jackknife(lambda mask: change[mask].mean(), groupings(trials))
        ...         yield Value("change", interval, (0, float("inf")), layer, decides=True)
    """

    modality: str | None = None
    axis_labels: tuple[str, str] = ("", "")
    passes: float = 2

    @abstractmethod
    def measure(self, setup: Setup) -> Iterator[Value | Curve]:
        """Run the experiment, or raise `DoesNotApply`.

        Args:
            setup: The attending observer, with methods that sample trials and record responses.

        Yields:
            Each measured `Value`, and each `Curve` to plot.
        """
