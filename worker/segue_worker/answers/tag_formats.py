"""The families that write each argument in a tag of its own."""

from dataclasses import replace

from segue_worker.answers.syntax import NAME, Calls, Parameters


def _dsml(key: str, block: str, space: str = "") -> Calls:
    """DeepSeek's tags, whose releases differ in the name of the outer one. Models misspell that name."""
    token = "\uff5cDSML\uff5c"
    tag, end = f"<{token}{space}", f"</{token}{space}"
    blocks = r"(?:\w*calls|tool)>"
    return Calls(
        key,
        names=(key,),
        signs=(token, f"{space}{block}>"),
        markers=(token,),
        head=rf'(?:{tag}{blocks}\s*+)*+{tag}invoke name="{NAME}">(?P<rest>)\s*+(?:{tag}parameter|{end}invoke>)',
        end=f"{end}{blocks}",
        parameters=Parameters(
            key=rf'{tag}parameter name="(?P<key>[^"]++)"(?: string="(?:(?P<string>true)|false)")?>',
            close=f"{end}parameter>",
            end=f"{end}invoke>",
            block_end=f"{end}{blocks}",
            next_call=f"{tag}invoke ",
            before=f'{tag}parameter name="KEY" string="true">',
            before_json=f'{tag}parameter name="KEY" string="false">',
            after=f"{end}parameter>\n",
        ),
        opening=f"{tag}{block}>\n",
        call=f'{tag}invoke name="NAME">\nARGUMENTS{end}invoke>\n',
        between="",
        closing=f"{end}{block}>",
    )


_Q = "[\"']?"
_PARAMETER_END = r"<\s*+/\s*+parameter\s*+>"
_FUNCTION = (
    rf"<function={_Q}{NAME}{_Q}(?:>|\n)(?:\s*+<function=(?P=name)>)*+"
    r"(?P<rest>)\s*+<(?:\s*+parameter\s*+=|/function>|/tool_call>)"
)
_QWEN = Calls(
    "qwen3_xml",
    names=("qwen3_xml", "qwen3_coder"),
    signs=("<function=", "<parameter="),
    markers=("<tool_call>", "</tool_call>", "</parameter>"),
    head=rf"(?:<tool_call>\s*+)++{_FUNCTION}",
    unmarked=_FUNCTION,
    filler="</function>",
    end="</tool_call>",
    parameters=Parameters(
        key=rf"""<\s*+parameter\s*+=\s*+{_Q}(?P<key>[^<>\n"']++){_Q}>""",
        lead=r"(?:\n|(?P<rest>)[^\n])",
        trail=r"\n?",
        close=_PARAMETER_END,
        end="</function>",
        block_end="</tool_call>",
        next_call="<tool_call>|<function=",
        before="<parameter=KEY>\n",
        after="\n</parameter>\n",
    ),
    opening="<tool_call>",
    call="\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
    between="\n<tool_call>",
)

_INVOKE = rf"<invoke name={_Q}{NAME}{_Q}>(?P<rest>)\s*+<(?:\s*+parameter\s|/invoke>)"
_MINIMAX = Calls(
    "minimax_m2",
    since=3,
    names=("minimax_m2",),
    signs=("<minimax:tool_call>",),
    markers=("<minimax:tool_call>", "</minimax:tool_call>", "</parameter>"),
    head=rf"(?:<minimax:tool_call>\s*+)++{_INVOKE}",
    unmarked=_INVOKE,
    again=_INVOKE,
    filler="</invoke>",
    end="</minimax:tool_call>",
    parameters=Parameters(
        key=rf"""<\s*+parameter\s++name\s*+=\s*+{_Q}(?P<key>[^<>\n"']++){_Q}\s*+>""",
        close=_PARAMETER_END,
        end="</invoke>",
        block_end="</minimax:tool_call>",
        next_call="<minimax:tool_call>|<invoke name=",
        before='<parameter name="KEY">',
        after="</parameter>\n",
    ),
    opening="<minimax:tool_call>\n",
    call='<invoke name="NAME">\nARGUMENTS</invoke>\n',
    between="",
    closing="</minimax:tool_call>",
)

_GLM_TAGS = Parameters(
    key=r"<arg_key>(?P<key>[^<]++)</arg_key>",
    lead=r"\s*+(?:<arg_value>|(?P<rest>)[^<])",
    close="</arg_value>",
    end="</tool_call>",
    next_call="<tool_call>",
    before="<arg_key>KEY</arg_key>\n<arg_value>",
    after="</arg_value>\n",
)
_GLM = Calls(
    "glm45",
    names=("glm45",),
    signs=("<arg_key>",),
    markers=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    head=rf"(?:<tool_call>\s*+)++{NAME}(?P<rest>)\s*+<(?:arg_key>|/tool_call>)",
    end="</tool_call>",
    parameters=_GLM_TAGS,
    opening="<tool_call>",
    call="NAME\nARGUMENTS</tool_call>",
    between="\n<tool_call>",
)

TAG_CALLS = (
    _dsml("deepseek_v41", "calls", " "),
    _dsml("deepseek_v4", "tool_calls"),
    _dsml("deepseek_v32", "function_calls"),
    _MINIMAX,
    _QWEN,
    replace(
        _GLM,
        key="glm47",
        names=("glm47",),
        signs=("</arg_key><arg_value>",),
        parameters=replace(_GLM_TAGS, before="<arg_key>KEY</arg_key><arg_value>", after="</arg_value>"),
        call="NAMEARGUMENTS</tool_call>",
        between="<tool_call>",
    ),
    _GLM,
)
