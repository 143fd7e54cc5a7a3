# GRPO on grade-school maths (GSM8K, Cobbe et al. 2021): a completion that ends in the right number
# scores 1. This wants a GPU; sums.py is a task that a laptop learns in minutes.
#   dstrain train examples/gsm8k_grpo.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
dataset: openai/gsm8k
dataset_config: main
prompt_column: question
completion_column: answer
wrap_in_chat_template: true
validation_split: 0.025

reward_funcs: last_number
num_generations: 8
max_completion_length: 256
mask_truncated_completions: true

global_batch_size: 16
max_steps: 300
learning_rate: 2.0e-6
eval_steps: 50

ds_config: auto
output_dir: runs/gsm8k-grpo
