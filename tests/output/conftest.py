import pytest


@pytest.fixture
def skip_figures(monkeypatch):
    """Make `save_result` write no figure, which is its slowest step."""
    monkeypatch.setattr("bioattn.output.sweeps.render_figure_files", lambda *args: {})
    monkeypatch.setattr("bioattn.plots.gain_by_layer", lambda *args, **kwargs: None)
