"""The stimuli and the questions of an experiment: displays and their factors, trials, tasks and readouts."""
