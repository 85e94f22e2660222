# Sorts CLINC150's queries into ten domains. Run it from the folder that holds clinc-domain/.
name: clinc-domain
trainer:
  max_steps: 300
  val_check_interval: 300
  log_every_n_steps: 50
model:
  language_model_path: google/flan-t5-small
  global_batch_size: 16
  task_templates:
    - taskname: clinc-domain
      prompt_template: "<|VIRTUAL_PROMPT_0|>{text} Topic: {label}"
      total_virtual_tokens: 20
      answer_field: label
  data:
    dataset_root: clinc-domain
