# A long prompt into 20 virtual tokens. The rows' labels are not read.
name: distil
trainer:
  max_steps: 40
  val_check_interval: 20
model:
  language_model_path: HuggingFaceTB/SmolLM2-135M-Instruct
  virtual_prompt_style: deep-prompt-tuning
  task_templates:
    - taskname: routing
      objective: distillation
      teacher_prompt_file: examples/support-desk/instructions.txt
      prompt_template: "<|VIRTUAL_PROMPT_0|>Message: {message}\nTeam:"
      total_virtual_tokens: 20
  inference:
    end_strings: ["\n"]
  data:
    train_ds: [examples/support-desk/training.jsonl]
    validation_ds: [examples/support-desk/validation.jsonl]
