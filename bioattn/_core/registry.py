"""The built-in components by name, except attention modules, which are in `nn/registry.py`.

The values are `module:name` references, so that a name is validated without importing torch.
"""

DISPLAYS = {
    "merged": "bioattn.paradigms.image_displays:Merged",
    "array": "bioattn.paradigms.image_displays:Array",
    "mixture": "bioattn.paradigms.audio_displays:Mixture",
}
TASKS = {
    "detection": "bioattn.paradigms.tasks:Detection",
    "readout": "bioattn.paradigms.tasks:Report",
}
SOURCES = {
    "tuning": "bioattn.attention.mechanisms.tuning_sources:Tuning",
    "uncentred": "bioattn.attention.mechanisms.tuning_sources:Uncentred",
    "gradient": "bioattn.attention.mechanisms.gradient:Gradient",
    "mapgrad": "bioattn.attention.mechanisms.gradient:MapGradient",
    "gaingrad": "bioattn.attention.mechanisms.gradient:GainGradient",
    "learned": "bioattn.attention.mechanisms.learned:Learned",
    "cue": "bioattn.attention.mechanisms.cue:CueDriven",
    "spatial": "bioattn.attention.mechanisms.spatial:Spatial",
    "uniform": "bioattn.attention.mechanisms.tuning_sources:Uniform",
    "bias": "bioattn.attention.mechanisms.bias:Bias",
}
RULES = {
    "multiplicative": "bioattn.attention.mechanisms.rules:Multiplicative",
    "additive": "bioattn.attention.mechanisms.rules:Additive",
    "positive": "bioattn.attention.mechanisms.rules:Positive",
    "normalized": "bioattn.attention.mechanisms.rules:Normalized",
}
CONTROLS = {
    "shuffled": "bioattn.attention.mechanisms.controls:Shuffled",
    "negated": "bioattn.attention.mechanisms.controls:Negated",
    "wrong-cue": "bioattn.attention.mechanisms.controls:WrongCue",
    "swapped": "bioattn.attention.mechanisms.controls:Swapped",
    "uncued": "bioattn.attention.mechanisms.controls:Uncued",
    "one-key": "bioattn.attention.mechanisms.controls:OneKey",
}
SIGNATURES = {
    "modulation": "bioattn.experiments.signatures.modulation:Modulation",
    "competition": "bioattn.experiments.signatures.competition:Competition",
    "scaling": "bioattn.experiments.signatures.scaling:Scaling",
    "feature-similarity": "bioattn.experiments.signatures.feature_similarity:FeatureSimilarity",
    "selection": "bioattn.experiments.signatures.selection:Selection",
    "cueing": "bioattn.experiments.signatures.cueing:Cueing",
    "set-size": "bioattn.experiments.signatures.set_size:SetSize",
    "masking": "bioattn.experiments.signatures.masking:Masking",
}
