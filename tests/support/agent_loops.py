"""A streamed tool loop in each of the clients that people use, written as their own guides write it.

`python -m tests.support.agent_loops URL...` prints each loop's final answer as JSON. It is a program of its own because
these libraries change the environment and the logging of whoever imports them. It can reach only this machine.
"""

import asyncio
import json
import os
import sys

QUESTION = "What is the weather in Oslo and in Lima?"
MODEL, KEY = "tiny", "key"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Tell the weather.", "parameters": CITY}
MOST_TURNS = 5


def weather(city: str) -> str:
    """Tell the weather.

    Args:
        city: Where.
    """
    return f"{len(city) + ord(city[0])} degrees in {city}"


def openai_chat(url):
    import openai

    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, _strict_response_validation=True)
    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    for _ in range(MOST_TURNS):
        with client.chat.completions.stream(model=MODEL, messages=messages, tools=tools) as stream:
            message = stream.get_final_completion().choices[0].message
        if not message.tool_calls:
            break
        messages.append(message)
        for call in message.tool_calls:
            result = weather(**call.function.parsed_arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


def openai_responses(url):
    import openai

    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, _strict_response_validation=True)
    items = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", **FUNCTION, "strict": True}]
    for _ in range(MOST_TURNS):
        with client.responses.stream(model=MODEL, input=items, tools=tools) as stream:
            response = stream.get_final_response()
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            break
        items += response.output
        for call in calls:
            result = weather(**call.parsed_arguments)
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return response.output_text


def anthropic_messages(url):
    import anthropic

    client = anthropic.Anthropic(base_url=url, api_key=KEY, _strict_response_validation=True)
    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"name": "weather", "input_schema": CITY}]
    for _ in range(MOST_TURNS):
        with client.messages.stream(model=MODEL, max_tokens=500, messages=messages, tools=tools) as stream:
            message = stream.get_final_message()
        if message.stop_reason != "tool_use":
            break
        calls = [block for block in message.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)} for call in calls]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    return message.content[-1].text


def anthropic_tool_runner(url):
    import anthropic

    runner = anthropic.Anthropic(base_url=url, api_key=KEY).beta.messages.tool_runner(
        model=MODEL,
        max_tokens=500,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_tool(weather)],
        max_iterations=MOST_TURNS,
        stream=True,
    )
    return runner.until_done().content[-1].text


def _agents(url, model_type):
    import agents
    import openai

    agents.set_tracing_disabled(True)

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY) as client:
            model = getattr(agents, model_type)(MODEL, client)
            agent = agents.Agent("Helper", instructions="Be brief.", model=model, tools=[agents.function_tool(weather)])
            result = agents.Runner.run_streamed(agent, QUESTION, max_turns=MOST_TURNS)
            async for _ in result.stream_events():
                pass
            return result.final_output

    return asyncio.run(run())


def agents_responses(url):
    return _agents(url, "OpenAIResponsesModel")


def agents_chat(url):
    return _agents(url, "OpenAIChatCompletionsModel")


def langchain_chat(url, **settings):
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    forecast = tool(weather)
    model = ChatOpenAI(model=MODEL, base_url=f"{url}/v1", api_key=KEY, **settings).bind_tools([forecast])
    messages = [("user", QUESTION)]
    for _ in range(MOST_TURNS):
        first, *rest = model.stream(messages)
        message = sum(rest, first)
        if not message.tool_calls:
            break
        messages += [message, *map(forecast.invoke, message.tool_calls)]
    return message.text


def langchain_responses(url):
    return langchain_chat(url, use_responses_api=True)


def _litellm(provider, base):
    import litellm

    litellm.telemetry = False
    messages = [{"role": "user", "content": QUESTION}]
    settings = {"model": f"{provider}/{MODEL}", "api_base": base, "api_key": KEY, "max_tokens": 500}
    for _ in range(MOST_TURNS):
        tools = [{"type": "function", "function": FUNCTION}]
        chunks = list(litellm.completion(**settings, messages=messages, tools=tools, stream=True))
        message = litellm.stream_chunk_builder(chunks).choices[0].message
        if not message.tool_calls:
            break
        messages.append(message)
        for call in message.tool_calls:
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "name": "weather", "content": result})
    return message.content


def litellm_chat(url):
    return _litellm("hosted_vllm", f"{url}/v1")


def litellm_responses(url):
    return _litellm("openai/responses", f"{url}/v1")


def litellm_messages(url):
    return _litellm("anthropic", url)


LOOPS = (
    *(openai_chat, openai_responses, anthropic_messages, anthropic_tool_runner, agents_responses, agents_chat),
    *(langchain_chat, langchain_responses, litellm_chat, litellm_responses, litellm_messages),
)
OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it reads .env files
    "HF_HUB_OFFLINE": "1",
}


def stay_on_this_machine(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        if host not in ("127.0.0.1", b"127.0.0.1"):
            raise OSError(f"A client tried to reach {host}.")


def outcome(loop, url):
    try:
        return loop(url)
    except Exception as error:
        return repr(error)


if __name__ == "__main__":
    os.environ.clear()  # no key, proxy or base URL of the developer's
    os.environ.update(OFFLINE)
    sys.addaudithook(stay_on_this_machine)
    print(json.dumps({loop.__name__: [outcome(loop, url) for url in sys.argv[1:]] for loop in LOOPS}))
