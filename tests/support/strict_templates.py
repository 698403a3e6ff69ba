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

OWN = {"mistral_listed": MISTRAL_LISTED, "minimax": MINIMAX}
