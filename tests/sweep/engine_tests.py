"""The architectures outside the sweep that an engine test compares with a reference.

`make sweep ARGS=--failed` copies a new entry into the package and the manual.
"""

ENGINE_TESTS = {
    "BertForSequenceClassification": "tests/engine/test_lora_and_pooling.py",
    "BertModel": "tests/engine/test_lora_and_pooling.py",
    "Gemma3ForConditionalGeneration": "tests/engine/test_towers.py",
    "Gemma4ForConditionalGeneration": "tests/engine/test_towers.py",
    "Gemma4UnifiedForConditionalGeneration": "tests/engine/test_towers.py",
    "Idefics3ForConditionalGeneration": "tests/engine/test_towers.py",
    "InternVLForConditionalGeneration": "tests/engine/test_towers.py",
    "LlavaForConditionalGeneration": "tests/engine/test_towers.py",
    "Mistral3ForConditionalGeneration": "tests/engine/test_towers.py",
    "MuseGlimmerForConditionalGeneration": "tests/engine/test_towers.py",
    "Qwen2_5_VLForConditionalGeneration": "tests/engine/test_towers.py",
    "Qwen3ForSequenceClassification": "tests/engine/test_qwen3_pooling.py",
    "Qwen3_5ForConditionalGeneration": "tests/engine/test_images.py",
    "Qwen3_5MoeForConditionalGeneration": "tests/engine/test_images.py",
    "Qwen3VLForConditionalGeneration": "tests/engine/test_images.py",
    "WhisperForConditionalGeneration": "tests/engine/test_speech.py",
}
