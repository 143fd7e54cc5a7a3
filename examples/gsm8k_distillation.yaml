# Distilling a larger model on grade-school maths (GSM8K, Cobbe et al. 2021).
#   dstrain train examples/gsm8k_distillation.yaml --nproc 2
model_name_or_path: HuggingFaceTB/SmolLM2-135M
teacher_model_name_or_path: HuggingFaceTB/SmolLM2-360M
dataset: openai/gsm8k
dataset_config: main
prompt_column: question
completion_column: answer
max_samples: 160
validation_split: 0.2

global_batch_size: 8
max_steps: 10
learning_rate: 3.0e-5
eval_on_start: true

output_dir: runs/gsm8k-distillation
