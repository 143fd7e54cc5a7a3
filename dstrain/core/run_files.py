"""The names of what a run leaves in its output folder, beside checkpoints and the model."""

RECORD = "run.json"
DS_CONFIG = "ds_config.json"
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
HISTOGRAMS = "histograms.jsonl"
STARTS = "starts.jsonl"
EPOCHS = "epochs.json"
REFERENCES = "references.cache"
LOGS = (METRICS, SAMPLES, HISTOGRAMS, STARTS, EPOCHS, DS_CONFIG)
