"""Finds the tokens at which llama.cpp ends generation.

Most files name only one end-of-sequence token, so llama.cpp also knows others by their spelling.
"""

from collections.abc import Mapping

_ENDINGS = (
    "</s>",
    "<eos>",
    "<EOT>",
    "_<EOT>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|call|>",
    "<|calls|>",
    "<|end|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|eot_id|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
# The marks of fill-in-the-middle that end a file, each looked for if the metadata names none.
_FILE_ENDINGS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}


def named_stops(roles: Mapping[str, int]) -> set[int]:
    """The stop tokens among those that the metadata gives a role, such as `eos`."""
    return {roles[role] for role in ("eos", "eot", "eom", *_FILE_ENDINGS) if role in roles}


def spelt_stops(ids: Mapping[str, int], roles: Mapping[str, int]) -> set[int]:
    """The stop tokens that are known by their spelling. They count as control tokens."""
    stops = {ids[piece] for piece in _ENDINGS if piece in ids}
    for role, pieces in _FILE_ENDINGS.items():
        if role not in roles:
            stops.update([ids[piece] for piece in pieces if piece in ids][:1])
    return stops
