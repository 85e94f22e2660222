# Routes support messages to five teams. For your own task, change the template and the data.
name: routing
trainer:
  max_steps: 150
  val_check_interval: 50
exp_manager:
  explicit_log_dir: $run
model:
  language_model_path: google/flan-t5-small  # a hub name or a folder
  virtual_prompt_style: prompt-tuning        # or deep-prompt-tuning, p-tuning
  global_batch_size: 16
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  data_parallel_size: auto                   # the ranks that are left
  task_templates:
    - taskname: routing
      prompt_template: "<|VIRTUAL_PROMPT_0|>Message: {message} Which team (account, billing, delivery, repairs or returns)? {team}"
      total_virtual_tokens: 10
      answer_field: team
  data:
    dataset_root: $data  # holds training.jsonl and validation.jsonl
