# A reward model, whose folder GRPO takes in --reward_funcs.
# The pairs are right and wrong solutions of GSM8K (Cobbe et al. 2021), derived by a script from the
# data of openai/grade-school-math. They are not human preferences.
#   dstrain train examples/gsm8k_reward.yaml --dataset preferences.jsonl --nproc 2
task: reward
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: gsm8k/preferences.jsonl
validation_split: 0.2

global_batch_size: 8
max_steps: 30
warmup_steps: 3
learning_rate: 5.0e-5

output_dir: runs/gsm8k-reward
