# What `make demo` runs. Paths are relative to the folder that you run it from.
name: demo
trainer:
  max_steps: 150
  val_check_interval: 50
exp_manager:
  checkpoint_callback_params:
    save_best_model: false  # the last prompt, so that the validation rows choose nothing
model:
  language_model_path: google/flan-t5-small
  virtual_prompt_style: prompt-tuning
  global_batch_size: 16
  task_templates:
    - taskname: routing
      prompt_template: "<|VIRTUAL_PROMPT_0|>Message: {message} Which team (account, billing, delivery, repairs or returns)? {team}"
      total_virtual_tokens: 10
      answer_field: team
  prompt_tuning:
    new_prompt_init_text: ["Send this customer's message to the right team."]
  data:
    train_ds: [examples/support-desk/training.jsonl]
    validation_ds: [examples/support-desk/validation.jsonl]
