# A task that needs no download, and that a 135M model gets partly right.
task: sums
custom_dataset: !function sums.load
output_type: generate_until
test_split: test
fewshot_split: train
doc_to_text: "{{a}} + {{b}} ="
doc_to_target: "{{a + b}}"
target_delimiter: " "
fewshot_delimiter: "\n"
num_fewshot: 5
generation_kwargs:
  until: ["\n"]
  do_sample: false
  max_gen_toks: 5
filter_list:
  - name: number
    filter:
      - function: regex
        regex_pattern: "([0-9]+)"
      - function: take_first
metric_list:
  - metric: exact_match
metadata:
  version: 1
