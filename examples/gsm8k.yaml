# Grade-school maths (GSM8K, Cobbe et al. 2021) as one user and one assistant turn.
#   dstrain train examples/gsm8k.yaml --nproc 2
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: openai/gsm8k
eval_dataset: openai/gsm8k
dataset_config: main
prompt_column: question
completion_column: answer
wrap_in_chat_template: true

global_batch_size: 32
learning_rate: 5e-5
warmup_ratio: 0.03
lr_scheduler_type: cosine

ds_config: zero3
eval_steps: 50
output_dir: runs/gsm8k
