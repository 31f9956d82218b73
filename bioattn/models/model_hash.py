"""Hash what a backbone's weights and probe pass do not determine: its code, attributes and data files."""

from functools import cached_property

import numpy as np

from bioattn._core.cache_keys import build_cache_key
from bioattn.models.backbone import Backbone
from bioattn.models.code_hash import log_unhashable
from bioattn.models.tracing.graph_hash import record_call_trace, to_byte_array


class ModelHash:
    """Hashes of a backbone's code and of its behavior on real `stimuli`, each computed at most once."""

    def __init__(self, backbone: Backbone, stimuli: np.ndarray) -> None:
        self._backbone, self._stimuli = backbone, stimuli
        self.code = backbone.hash_state()
        self.cache_key = self.code.cache_key
        if self.code.has_user_code:
            log_unhashable(self.code, backbone.name)
            inputs, calls = to_byte_array(backbone.preprocess(stimuli)), self.calls_hash
            self.cache_key = build_cache_key("network", code=self.code.cache_key, inputs=inputs, calls=calls)

    @cached_property
    def calls_hash(self) -> str:
        """The hash of the model's calls on the stimuli, which enters the keys of saved weights."""
        return record_call_trace(self._backbone.model, self._backbone.preprocess(self._stimuli)).hash_trace()
