# Classifying bank customers' questions into 77 intents (BANKING77, Casanueva et al. 2020).
#   dstrain train examples/banking77.yaml
model_name_or_path: sentence-transformers/all-MiniLM-L6-v2
dataset: PolyAI/banking77
eval_dataset: PolyAI/banking77
max_length: 48

global_batch_size: 32
per_device_train_batch_size: 8  # rows are grouped by length, so small batches pad less
num_train_epochs: 2
learning_rate: 4.0e-4
warmup_ratio: 0.1

output_dir: runs/banking77
