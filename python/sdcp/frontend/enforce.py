"""Makes the one grammar of a request, from its response format, tools and model's syntax."""

from collections.abc import Sequence
from dataclasses import replace

from sdcp.frontend.chat.grammar import Demands, turn_grammar
from sdcp.frontend.chat.lark import Lark
from sdcp.frontend.chat.model import ModelFormat
from sdcp.frontend.chat.prefill import Begun
from sdcp.frontend.chat.syntax import Span
from sdcp.frontend.chat.toolset import ToolSet
from sdcp.frontend.params import BadParameter, Params, schema_of
from sdcp.grammar.relax import Budget, enforceable
from sdcp.grammar.schemas import MAX_GRAMMAR_CHARS, BadGrammar, json_part


def enforce(
    params: Params,
    tools: ToolSet,
    form: ModelFormat | None,
    prompt: Sequence[int],
    thinks: bool,
    begun: Begun = None,
) -> Params:
    """Parameters whose grammar is known to compile. It blocks, and raises BadParameter.

    `form` is None for a prompt that is no chat. `thinks` lets the model begin to think.
    """
    budget, answer = Budget(), None
    if params.grammar is not None:
        if tools.names:
            raise BadParameter("grammar", "cannot be combined with tools")
        params.vet()  # by itself, so that it cannot close the rule that will hold it
        # llguidance's JSON form of a grammar cannot stand inside a rule.
        if not thinks or params.grammar.lstrip().startswith("{"):
            return params
        answer = f"%lark {{\n{params.grammar}\n}}"
    try:
        if (asked := schema_of(params.response_format)) is not None:
            answer = json_part(enforceable(*asked, budget))
    except BadGrammar as error:
        raise BadParameter("response_format", str(error)) from None
    grammar = bare = f"start: {answer}"
    if form is not None:
        lark = Lark(form.tokens, forcing=not (tools.names and form.has_text_tokens))
        syntax, state = form.syntax, form.thinking_at(prompt, begun)
        if begun == "answer":
            syntax = replace(syntax, answer=Span(close=syntax.answer.close))
        if state == "closed" and syntax.channels:  # a Harmony prompt has begun the answer
            if tools.required:
                state = "open"  # that message has to end before a call
            else:
                syntax = replace(syntax, channels=None)
        rules, exact = tools.rules(lark, syntax, budget), params.grammar is not None
        demands = Demands(rules, answer, tools.required, tools.parallel, exact)
        may_open = thinks and syntax.thinks and state == "unbegun"
        grammar = turn_grammar(lark, syntax, demands, state == "open", may_open)
    if params.grammar is not None and grammar == bare:
        return params
    param = "tools" if tools.names else "grammar" if params.grammar else "response_format"
    if len(grammar) > MAX_GRAMMAR_CHARS:
        raise BadParameter(param, f"would make a grammar of over {MAX_GRAMMAR_CHARS} characters")
    params = replace(params, response_format=None, grammar=grammar)
    params.vet(param)
    return params
