"""Turns prompts and conversations into text and tool calls, for every API. It knows no HTTP.

A `request` is tokenized by `prepare`, run by `jobs`, and parsed into `events` by `output`.
"""
