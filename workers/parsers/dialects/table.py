"""The dialects. Each is spelt as its family's chat template writes it, line breaks included."""

from tailrace.workers.parsers.dialect import Dialect
from tailrace.workers.parsers.dialects.history import (
    fit_for_harmony,
    number_ids,
    numbered_call_id,
    one_call_a_turn,
    shorten_ids,
)
from tailrace.workers.parsers.harmony import HarmonyReader
from tailrace.workers.parsers.notations.elements import Elements
from tailrace.workers.parsers.notations.literal_reader import GEMMA_QUOTE
from tailrace.workers.parsers.notations.literals import GEMMA, PYTHON
from tailrace.workers.parsers.notations.tagged import Tagged
from tailrace.workers.parsers.syntax import Syntax
from tailrace.workers.parsers.thought import Thought

_OBJECT = '{"name": "$name", "arguments": $arguments}'
_LLAMA_OBJECT = '{"name": "$name", "parameters": $arguments}'
_PYTHON_CALL = "$name($arguments)"
_DSML = "｜DSML｜"
_M3 = "]<]minimax[>["

_HERMES = Syntax("<tool_call>\n$calls\n</tool_call>", _OBJECT, separator="\n", shares_block=False)
_PYTHON_LIST = Syntax("[$calls]", _PYTHON_CALL, PYTHON, ", ")
_DEEPSEEK_BLOCK = "<｜tool▁calls▁begin｜>$calls<｜tool▁calls▁end｜>"
_KIMI_BLOCK = "<|tool_calls_section_begin|>$calls<|tool_calls_section_end|>"
_KIMI_CALL = "<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>$arguments<|tool_call_end|>"


def _functions(tag: str, pad: str) -> Syntax:
    arguments = Tagged(f"<parameter=$key>{pad}$value{pad}</parameter>\n")
    return Syntax(f"<{tag}>\n$calls\n</{tag}>", "<function=$name>\n$arguments</function>", arguments, "\n", False)


def _glm(gap: str) -> Syntax:
    arguments = Tagged(f"<arg_key>$key</arg_key>{gap}<arg_value>$value</arg_value>{gap}")
    return Syntax("$calls", f"<tool_call>$name{gap}$arguments</tool_call>", arguments, gap)


def _hunyuan(suffix: str) -> Syntax:
    def tagged(spelling: str) -> str:
        return spelling.replace(">", f"{suffix}>")

    arguments = Tagged(tagged("<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n"))
    call = tagged("<tool_call>$name<tool_sep>\n$arguments</tool_call>\n")
    return Syntax(tagged("<tool_calls>\n$calls</tool_calls>"), call, arguments)


def _dsml(block: str, prefix: str = _DSML) -> Syntax:
    arguments = Tagged(f'<{prefix}parameter name="$key" string="$is_string">$value</{prefix}parameter>\n')
    call = f'<{prefix}invoke name="$name">\n$arguments</{prefix}invoke>\n'
    return Syntax(f"<{prefix}{block}>\n$calls</{prefix}{block}>", call, arguments)


# Where several fit a chat template equally well, the first is taken.
DIALECTS = (
    Dialect(
        names=("mistral",),
        calls=(
            Syntax("$calls", "[TOOL_CALLS]$name[ARGS]$arguments"),
            Syntax("$calls", "[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments"),
            Syntax("[TOOL_CALLS][$calls]", _OBJECT, separator=", "),
            Syntax("$calls", "[TOOL_CALLS]$name$arguments"),
        ),
        thought=Thought("[THINK]", "[/THINK]"),
        signs=(("[TOOL_CALLS]",),),
        adapt_history=shorten_ids,
    ),
    Dialect(
        names=("hermes", "qwen", "qwen25", "qwen3_json", "granite4"),
        calls=(_HERMES,),
        signs=(("<tool_call>", '{"name"'), ("<tool_call>", '{"arguments"'), ("<tool_call></tool_call>", "json")),
    ),
    Dialect(
        names=("qwen3_coder", "qwen3_xml", "step3p5"),
        style="qwen_xml",
        calls=(_functions("tool_call", "\n"), _HERMES),
        signs=(("<tool_call>", "<function=", "<parameter="),),
    ),
    Dialect(
        names=("seed_oss",),
        calls=(_functions("seed:tool_call", ""),),
        thought=Thought("<seed:think>", "</seed:think>"),
    ),
    Dialect(names=("glm45", "ling3"), calls=(_glm("\n"), _glm("")), signs=(("<tool_call>", "<arg_key>"),)),
    Dialect(names=("glm47", "poolside_v1"), style="glm_xml", calls=(_glm(""), _glm("\n"))),
    Dialect(
        names=("hy_v3",),
        calls=(_hunyuan(":opensource"), _hunyuan("")),
        thought=Thought("<think:opensource>", "</think:opensource>"),
    ),
    Dialect(
        names=("openai", "openai_gptoss", "gpt_oss"),
        calls=(
            Syntax(
                "$calls",
                "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
                separator=None,
            ),
        ),
        thought=Thought(
            "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", before_answer="<|channel|>final<|message|>"
        ),
        reader=HarmonyReader,
        signs=(("<|channel|>", "<|message|>", "analysis"),),
        adapt_history=fit_for_harmony,
    ),
    Dialect(
        names=("gemma4",),
        calls=(Syntax("$calls", "<|tool_call>call:$name{$arguments}<tool_call|>", GEMMA),),
        thought=Thought("<|channel>", "<channel|>", label="thought"),
        tokens=(GEMMA_QUOTE,),
        signs=(("<|tool_call>call:", GEMMA_QUOTE),),
    ),
    Dialect(
        names=("deepseek_v3", "deepseekv3"),
        calls=(
            Syntax(
                _DEEPSEEK_BLOCK,
                "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
                separator="\n",
            ),
        ),
        signs=(("<｜tool▁sep｜>", "```json"),),
    ),
    Dialect(
        names=("deepseek_v31", "deepseekv31"),
        calls=(Syntax(_DEEPSEEK_BLOCK, "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>"),),
        signs=(("<｜tool▁sep｜>",),),
    ),
    Dialect(
        names=("deepseek_v32", "deepseekv32"),
        style="deepseek_xml",
        calls=(_dsml("function_calls"),),
        tokens=(_DSML,),
        signs=((f"{_DSML}function_calls",),),
    ),
    Dialect(
        names=("deepseek_v4", "deepseekv4"),
        calls=(_dsml("tool_calls"),),
        tokens=(_DSML,),
        signs=((f"{_DSML}tool_calls",),),
    ),
    Dialect(names=("deepseek_v41",), style="deepseek_v4_1_xml", calls=(_dsml("calls", f"{_DSML} "),), tokens=(_DSML,)),
    Dialect(
        names=("kimi_k2",),
        calls=(Syntax(_KIMI_BLOCK, _KIMI_CALL), Syntax(_KIMI_BLOCK, _KIMI_CALL.replace("functions.", ""))),
        signs=(("<|tool_calls_section_begin|>", "<|tool_call_argument_begin|>"),),
        new_call_id=numbered_call_id,
        adapt_history=number_ids,
    ),
    Dialect(
        names=("minimax_m2",),
        style="minimax_xml",
        calls=(
            Syntax(
                "<minimax:tool_call>\n$calls</minimax:tool_call>",
                '<invoke name="$name">\n$arguments</invoke>\n',
                Tagged('<parameter name="$key">$value</parameter>\n'),
            ),
        ),
        signs=(("<minimax:tool_call>", "<parameter name="),),
    ),
    Dialect(
        names=("minimax_m3",),
        style="minimax_m3_xml",
        calls=(
            Syntax(
                f"{_M3}<tool_call>\n$calls{_M3}</tool_call>",
                f'{_M3}<invoke name="$name">$arguments{_M3}</invoke>\n',
                Elements(_M3),
            ),
        ),
        thought=Thought("<mm:think>", "</mm:think>"),
        tokens=(_M3,),
        signs=((_M3, "<invoke name="),),
    ),
    Dialect(
        names=("lfm2",),
        calls=(Syntax("<|tool_call_start|>[$calls]<|tool_call_end|>", _PYTHON_CALL, PYTHON, ", "),),
        signs=(("<|tool_call_start|>",), ("<|tool_list_start|>",), ("List of tools: [", "keep_past_thinking")),
    ),
    Dialect(
        names=("olmo3",),
        calls=(Syntax("<function_calls>$calls</function_calls>", _PYTHON_CALL, PYTHON, "\n"),),
        signs=(("<function_calls>", "<functions>", "<|im_start|>"),),
    ),
    Dialect(
        names=("pythonic", "llama4_pythonic"),
        calls=(_PYTHON_LIST, Syntax("<|python_start|>[$calls]<|python_end|>", _PYTHON_CALL, PYTHON, ", ")),
        signs=(("[func_name1(params_name1=",),),
    ),
    Dialect(
        names=("llama3_json", "llama4_json", "llama3"),
        calls=(
            Syntax("$calls", _LLAMA_OBJECT, separator="; "),
            Syntax("<|python_tag|>$calls", _LLAMA_OBJECT, separator="; "),
            Syntax("<|python_start|>$calls<|python_end|>", _LLAMA_OBJECT, separator="; "),
            Syntax("$calls", "<function=$name>$arguments</function>"),
        ),
        adapt_history=one_call_a_turn,
        signs=(("<|python_tag|>",), ("ipython", '"parameters"')),
    ),
    Dialect(
        names=(
            *("think", "deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41", "qwen3", "glm45", "glm47"),
            *("kimi_k2", "minimax_m2", "nemotron_v3", "olmo3", "mimo", "step3", "step3p5", "poolside_v1", "ling3"),
        ),
        thought=Thought("<think>", "</think>"),
    ),
)

# The calls that a grammar forces on a model whose dialect is unknown, or is a user's own: one, or a list.
BARE_CALL = Dialect(names=(), calls=(Syntax("$calls", _OBJECT, separator=None),))
BARE_CALLS = Dialect(names=(), calls=(Syntax("[$calls]", _OBJECT, separator=", "),))
