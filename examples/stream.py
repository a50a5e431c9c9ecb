"""Streams an answer. Usage: python stream.py [TARGET [DRAFT]]"""

import sys

import sdcp

target, draft, *_ = *sys.argv[1:], None, None
settings = sdcp.Settings(generation_config="auto")  # sample as the model's makers ask
with sdcp.LLM(target, draft, settings) as llm:
    for delta in llm.stream("Why is the sky blue?", sdcp.Params(max_tokens=64)):
        print(delta.text, end="", flush=True)
    print()
