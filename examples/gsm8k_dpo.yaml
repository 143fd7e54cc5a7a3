# Preferring right solutions of GSM8K (Cobbe et al. 2021) to wrong ones. The pairs are derived by a
# script from the data of openai/grade-school-math, and are not human preferences.
#   dstrain train examples/gsm8k_dpo.yaml --dataset preferences.jsonl --nproc 2
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: gsm8k/preferences.jsonl
validation_split: 0.15

global_batch_size: 8
max_steps: 16
learning_rate: 2.0e-5

ds_config: zero2
output_dir: runs/gsm8k-dpo
