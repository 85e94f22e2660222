# Names a spoken digit. Rows have audio, audio_type: SPEECH and label; recordings are in tar shards.
name: speech-digits
trainer:
  max_steps: 200
  val_check_interval: 200
model:
  language_model_path: google/flan-t5-small
  speech_encoder: openai/whisper-tiny
  task_templates:
    - taskname: digits
      prompt_template: "<|VIRTUAL_PROMPT_0|>{audio} Digit: {label}"
      total_virtual_tokens: 10
      answer_field: label
  data:
    train_manifest: spoken-digits/training_manifest.jsonl
    train_audio_path: spoken-digits/training_{0..3}.tar
    validation_manifest: spoken-digits/validation_manifest.jsonl
    validation_audio_path: spoken-digits/validation_*.tar
    test_manifest: spoken-digits/test_manifest.jsonl
    test_audio_path: spoken-digits/test_*.tar
