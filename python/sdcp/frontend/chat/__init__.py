"""Thinking and tool calls, in whatever syntax a model's chat template has for them.

`derive` finds a template's `syntax`. With it, `turns` prepares a conversation for the template,
`grammar` enforces the output, and `reader` parses it.
"""
