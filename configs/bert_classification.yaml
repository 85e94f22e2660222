# Sorts support messages with a frozen MiniLM, a prompt and a linear head.
name: bert-classification
trainer:
  max_steps: 100
  val_check_interval: 50
model:
  language_model_path: sentence-transformers/all-MiniLM-L6-v2
  task_templates:
    - taskname: routing
      objective: classification
      prompt_template: "<|VIRTUAL_PROMPT_0|>{message}"
      answer_field: team
  data:
    dataset_root: examples/support-desk
