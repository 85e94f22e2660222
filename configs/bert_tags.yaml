# Finds products and days in support messages: a tag for each word.
name: bert-tags
trainer:
  max_steps: 60
  val_check_interval: 30
model:
  language_model_path: sentence-transformers/all-MiniLM-L6-v2
  virtual_prompt_style: deep-prompt-tuning
  task_templates:
    - taskname: entities
      objective: token-classification
      prompt_template: "{words}"
      answer_field: tags
  data:
    dataset_root: examples/entities
