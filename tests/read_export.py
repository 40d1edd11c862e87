"""Reads exports with whichever transformers is on the path: `python read_export.py DIRECTORY...`.

Beside each directory it writes the prompt's ids and the logits, which `test_export_readers.py` compares with ours.
"""

import sys

import torch
import transformers

MESSAGES = [{"role": "user", "content": "do you like the old red cat ? i have a dog . do you sing in the rain ?"}]


def read_export(directory):
    config = transformers.AutoConfig.from_pretrained(directory)
    auto_class = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = auto_class.from_pretrained(directory, attn_implementation="eager")  # 4.57's SDPA skips Gemma 2's softcap
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    inputs = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    output = model.generate(**inputs, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
    return {"input_ids": inputs["input_ids"], "logits": output.logits[0]}


if __name__ == "__main__":
    for directory in sys.argv[1:]:
        torch.save(read_export(directory) | {"version": transformers.__version__}, f"{directory}.pt")
