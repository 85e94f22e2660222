# P-tuning of a decoder on two pipeline stages, with virtual tokens in two places:
#   torchrun --nproc-per-node 2 launch/pretune.py --config configs/gpt_p_tuning.yaml
name: gpt-p-tuning
trainer:
  max_epochs: 10
model:
  language_model_path: distilbert/distilgpt2
  pipeline_model_parallel_size: 2
  virtual_prompt_style: p-tuning
  p_tuning:
    encoder_type: tpmlp
    dropout: 0.1
  global_batch_size: 16
  task_templates:
    - taskname: routing
      prompt_template: "<|VIRTUAL_PROMPT_0|>Message: {message}<|VIRTUAL_PROMPT_1|> Team: {team}"
      total_virtual_tokens: 12
      virtual_token_splits: [10, 2]
      truncate_field: message
      answer_field: team
  data:
    train_ds: [examples/support-desk/training.jsonl]
    validation_ds: [examples/support-desk/validation.jsonl]
