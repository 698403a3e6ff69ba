"""Small templates of our own, with the markup and the demands of those that no package publishes."""

# As Mixtral 8x22B's and Mistral Nemo's: roles must alternate, ids have nine characters, a remark beside calls is
# passed over, and so is the system message unless a user speaks last.
MISTRAL_LISTED = (
    "{% set system = messages[0].content if messages[0].role == 'system' %}"
    "{% set turns = messages[1:] if system else messages %}"
    "{% for m in turns if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('Take turns.') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
    "<s>{% if tools %}[AVAILABLE_TOOLS] {{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "{% for m in turns %}{% if m.role == 'user' %}[INST] {{ system + '\n\n' if system and loop.last }}"
    "{{ '' + m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}"
    "{{ raise_exception('Nine.') if c.id | length != 9 }}"
    "{{ dict(c.function, id=c.id) | tojson }}{{ ', ' if not loop.last }}{% endfor %}]</s>"
    "{% elif m.role == 'tool' %}{{ raise_exception('Nine.') if m.tool_call_id | length != 9 }}"
    '[TOOL_RESULTS] {"content": {{ m.content }}, "call_id": "{{ m.tool_call_id }}"}[/TOOL_RESULTS]'
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)

# As MiniMax-M2's: it shows only a first system message, and refuses a result that follows no call.
MINIMAX = (
    "]~b]system\n{{ messages[0].content if messages[0].role == 'system' }}"
    "{% for tool in tools or [] %}<tool>{{ tool.function | tojson }}</tool>\n{% endfor %}[e~[\n"
    "{% for m in messages %}{% if m.role == 'user' %}]~b]user\n{{ m.content }}[e~[\n"
    "{% elif m.role == 'tool' %}"
    "{{ raise_exception('No call.') if loop.first or not (loop.previtem.tool_calls or loop.previtem.role == 'tool') }}"
    "]~b]tool\n<response>{{ m.content }}</response>[e~[\n"
    "{% elif m.role == 'assistant' %}]~b]ai\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    '{% if m.tool_calls %}<minimax:tool_call>\n{% for c in m.tool_calls %}<invoke name="{{ c.function.name }}">\n'
    '{% for key, value in c.function.arguments | items %}<parameter name="{{ key }}">'
    "{{ value if value is string else value | tojson }}</parameter>\n{% endfor %}</invoke>\n{% endfor %}"
    "</minimax:tool_call>{% endif %}[e~[\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}]~b]ai\n<think>\n{% endif %}"
)

# As Kimi K2 Thinking's: the ids stand for the calls' names, and head their results.
KIMI = (
    "{% if tools %}<|im_system|>tool_declare<|im_middle|>{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_{{ 'system' if m.role == 'tool' else m.role }}|>{{ m.role }}<|im_middle|>"
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.role == 'tool' %}## Return of {{ m.tool_call_id }}\n{% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}"
    "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
)

# As Nemotron Nano 2's: it opens a thought, and shows no earlier one.
NEMOTRON_H = (
    "<SPECIAL_10>System\n{{ messages[0].content if messages[0].role == 'system' }}"
    "{% if tools %}<AVAILABLE_TOOLS>{{ tools | map(attribute='function') | list | tojson }}</AVAILABLE_TOOLS>"
    "{% endif %}{% for m in messages %}{% if m.role == 'user' %}<SPECIAL_11>User\n{{ m.content }}\n"
    "{% elif m.role == 'tool' %}<SPECIAL_11>User\n<TOOL_RESPONSE>[{{ m.content }}]</TOOL_RESPONSE>\n"
    "{% elif m.role == 'assistant' %}<SPECIAL_11>Assistant\n{{ m.content }}{% if m.tool_calls %}"
    "<TOOLCALL>{{ m.tool_calls | map(attribute='function') | list | tojson }}</TOOLCALL>{% endif %}"
    "{{ '\n' }}<SPECIAL_12>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<SPECIAL_11>Assistant\n<think>\n{% endif %}"
)

# As Ministral 3 Reasoning's: a thought is shown only if it is a part of the content.
MINISTRAL = (
    "<s>{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}{% for m in messages %}"
    "{% set mark = {'system': 'SYSTEM_PROMPT', 'user': 'INST', 'tool': 'TOOL_RESULTS'}.get(m.role) %}"
    "{% if mark %}[{{ mark }}]{{ '' + m.content }}[/{{ mark }}]{% else %}"
    "{% for p in ([{'text': m.content}] if m.content is string else m.content) %}"
    "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}"
    "{% for c in m.tool_calls or [] %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}"
    "{% endfor %}</s>{% endif %}{% endfor %}"
)

OWN = {
    "mistral_listed": MISTRAL_LISTED,
    "minimax": MINIMAX,
    "kimi": KIMI,
    "nemotron_h": NEMOTRON_H,
    "ministral": MINISTRAL,
}
