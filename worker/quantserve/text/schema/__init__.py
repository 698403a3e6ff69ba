"""JSON Schema as grammar rules.

llguidance has a compiler of its own for this, but it holds numbers as floats, lets an escaped key pass for another
property, and finds some faults only in mid-answer. Nor can it write the bare values of `qwen3_coder`.
So the schema is taken apart here, and llguidance gets the rules and the regular expressions.
"""
