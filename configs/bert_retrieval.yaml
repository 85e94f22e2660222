# Finds the sentence that answers a question. Rows have query, pos_doc and neg_doc.
name: bert-retrieval
trainer:
  max_steps: 100
  val_check_interval: 50
model:
  language_model_path: sentence-transformers/all-MiniLM-L6-v2
  virtual_prompt_style: deep-prompt-tuning
  task_templates:
    - taskname: search
      objective: retrieval
      total_virtual_tokens: 10
  data:
    dataset_root: squad-retrieval
