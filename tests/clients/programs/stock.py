"""Uses one stock client as its own guide does, and prints what it got as JSON.

The address and the key come from the environment. Each function gives the answers of a chat, a
stream, a tool loop and a request for a typed answer.
"""

import asyncio
import json
import os
import sys

from pydantic import BaseModel

HELLO, WEATHER, CITY = "Say hello.", "Weather in Oslo?", "Name a city and its population."
MODEL = "default"


class City(BaseModel):
    city: str
    population: int


class Place(BaseModel):
    city: str


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"Rain in {city}"


def user(content):
    return [{"role": "user", "content": content}]


def chat_loop(create, tool):
    messages = user(WEATHER)
    message = create(model=MODEL, messages=messages, tools=[tool]).choices[0].message
    (call,) = message.tool_calls
    output = get_weather(**json.loads(call.function.arguments))
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": output}]
    return create(model=MODEL, messages=messages, tools=[tool]).choices[0].message.content


def openai_chat():
    import openai

    chat = openai.OpenAI().chat.completions
    yield chat.create(model=MODEL, messages=user(HELLO)).choices[0].message.content
    with chat.stream(model=MODEL, messages=user(HELLO)) as stream:
        yield [event.delta for event in stream if event.type == "content.delta"]
    yield chat_loop(chat.parse, openai.pydantic_function_tool(Place, name="get_weather"))
    typed = chat.parse(model=MODEL, messages=user(CITY), response_format=City)
    yield typed.choices[0].message.parsed


def openai_responses():
    import openai

    responses = openai.OpenAI().responses
    yield responses.create(model=MODEL, input=HELLO).output_text
    with responses.stream(model=MODEL, input=HELLO) as stream:
        yield [event.delta for event in stream if event.type == "response.output_text.delta"]
    tools = [openai.pydantic_function_tool(Place, name="get_weather")]
    items = user(WEATHER) + responses.parse(model=MODEL, input=WEATHER, tools=tools).output
    output = get_weather(items[-1].parsed_arguments.city)
    items.append({"type": "function_call_output", "call_id": items[-1].call_id, "output": output})
    yield responses.parse(model=MODEL, input=items, tools=tools).output_text
    yield responses.parse(model=MODEL, input=CITY, text_format=City).output_parsed


def anthropic():
    from anthropic import Anthropic, beta_tool

    client, asked = Anthropic(), {"model": MODEL, "max_tokens": 1024}
    yield client.messages.create(messages=user(HELLO), **asked).content[-1].text
    with client.messages.stream(messages=user(HELLO), **asked) as stream:
        yield list(stream.text_stream)
    tools = [beta_tool(get_weather)]
    runner = client.beta.messages.tool_runner(messages=user(WEATHER), tools=tools, **asked)
    yield runner.until_done().content[-1].text
    yield client.messages.parse(messages=user(CITY), output_format=City, **asked).parsed_output


def openai_agents():
    from agents import Agent, Runner, function_tool

    async def pieces():
        events = Runner.run_streamed(agent, HELLO).stream_events()
        raw = [event.data async for event in events if event.type == "raw_response_event"]
        return [event.delta for event in raw if event.type == "response.output_text.delta"]

    agent = Agent(name="Assistant", model=MODEL, tools=[function_tool(get_weather)])
    with asyncio.Runner() as loop:
        yield loop.run(Runner.run(agent, HELLO)).final_output
        yield loop.run(pieces())
        yield loop.run(Runner.run(agent, WEATHER)).final_output
        yield loop.run(Runner.run(agent.clone(output_type=City), CITY)).final_output


def pydantic_ai(provider="openai"):
    from pydantic_ai import Agent

    model = f"{provider}:{MODEL}"
    yield Agent(model).run_sync(HELLO).output
    yield list(Agent(model).run_stream_sync(HELLO).stream_text(delta=True, debounce_by=None))
    yield Agent(model, tools=[get_weather]).run_sync(WEATHER).output
    yield Agent(model, output_type=City).run_sync(CITY).output


def langchain(provider="openai"):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    model = init_chat_model(f"{provider}:{MODEL}")
    yield asyncio.run(model.ainvoke(HELLO)).text
    yield [chunk.text for chunk in model.stream(HELLO)]
    yield create_agent(model, [get_weather]).invoke({"messages": WEATHER})["messages"][-1].text
    yield model.with_structured_output(City).invoke(CITY)


def llama_index():
    from llama_index.core import PromptTemplate
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.llms.openai_like import OpenAILike

    async def loop():
        return await FunctionAgent(tools=[get_weather], llm=model).run(WEATHER)

    model = OpenAILike(model=MODEL, is_chat_model=True, is_function_calling_model=True)
    yield model.complete(HELLO).text
    yield [part.delta for part in model.stream_complete(HELLO)]
    yield asyncio.run(loop()).response.content
    yield model.structured_predict(City, PromptTemplate(CITY))


def litellm():
    from litellm import completion

    def create(model=MODEL, **asked):
        return completion(model=f"openai/{model}", **asked)

    yield create(messages=user(HELLO)).choices[0].message.content
    chunks = create(messages=user(HELLO), stream=True)
    yield [chunk.choices[0].delta.content or "" for chunk in chunks]
    function = {"name": "get_weather", "parameters": Place.model_json_schema()}
    yield chat_loop(create, {"type": "function", "function": function})
    typed = create(messages=user(CITY), response_format=City)
    yield City.model_validate_json(typed.choices[0].message.content)


def instructor():
    import instructor

    client = instructor.from_provider(f"openai/{MODEL}", base_url=os.environ["OPENAI_BASE_URL"])

    def create(**asked):
        # It takes only dicts as messages.
        messages = [m if isinstance(m, dict) else m.model_dump() for m in asked.pop("messages")]
        return client.create(response_model=None, messages=messages, **asked)

    yield create(messages=user(HELLO)).choices[0].message.content
    # What it streams is always an object.
    yield list(client.create_partial(messages=user(CITY), response_model=City))[-1]
    function = {"name": "get_weather", "parameters": Place.model_json_schema()}
    yield chat_loop(create, {"type": "function", "function": function})
    yield client.create(messages=user(CITY), response_model=City)


if __name__ == "__main__":
    answers = list(globals()[sys.argv[1]](*sys.argv[2:]))
    print(json.dumps(answers, default=BaseModel.model_dump))
