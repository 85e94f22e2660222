"""A config as a person types it. Its backbone and its data do not exist."""

SHORT = """\
name: shop
exp_manager:
  explicit_log_dir: out/${name}
model:
  language_model_path: somewhere
  optim: {lr: 1e-4}
  task_templates:
    - taskname: price
      prompt_template: "<|VIRTUAL_PROMPT_0|>{item} costs ${price}"
      total_virtual_tokens: 5
      answer_field: price
"""
TASK = "model.task_templates.0"


def write_yaml(folder, text=SHORT):
    (folder / "config.yaml").write_text(text)
    return folder / "config.yaml"
