# An encoder-decoder on grade-school maths (GSM8K, Cobbe et al. 2021).
#   dstrain train examples/gsm8k_t5.yaml --nproc 2
model_name_or_path: google-t5/t5-small
dataset: openai/gsm8k
eval_dataset: openai/gsm8k
dataset_config: main

global_batch_size: 8
max_steps: 20
learning_rate: 5.0e-4

ds_config: zero3
eval_on_start: true
eval_samples: 1
max_new_tokens: 24
output_dir: runs/gsm8k-t5
