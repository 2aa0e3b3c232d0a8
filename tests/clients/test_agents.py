"""Each framework as its own documentation uses it."""

import json

import pytest

from tests.clients.conftest import ANSWER, CITY

QUESTION = "What is the weather?"
TOO_LONG = " a" * 9000
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


@pytest.fixture(autouse=True)
def default_address(agent, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", agent.url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")


@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
async def test_langchain(agent, responses):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    weather = tool(agent.get_weather)
    model = ChatOpenAI(model="smol", streaming=True, use_responses_api=responses).bind_tools([weather])
    await agent.will_call()
    asked = await model.ainvoke(QUESTION)
    assert (await model.ainvoke([QUESTION, asked, await weather.ainvoke(*asked.tool_calls)])).text == ANSWER
    with pytest.raises(ContextOverflowError):
        await model.ainvoke(TOO_LONG)


async def test_litellm(agent):
    import litellm

    async def ask(*messages):
        tools = [{"type": "function", "function": {"name": "get_weather", "parameters": PARAMETERS}}]
        return (await litellm.acompletion("openai/smol", list(messages), tools=tools)).choices[0].message

    await agent.will_call()
    asked = await ask(question := {"role": "user", "content": QUESTION})
    [call] = asked.tool_calls
    result = await agent.get_weather(**json.loads(call.function.arguments))
    assert (await ask(question, asked, {"role": "tool", "tool_call_id": call.id, "content": result})).content == ANSWER
    assert asked.reasoning_content == "I ask."
    with pytest.raises(litellm.ContextWindowExceededError):
        await ask({"role": "user", "content": TOO_LONG})


@pytest.mark.parametrize("model", ["openai:smol", "openai-chat:smol"], ids=["default", "chat"])
async def test_pydantic_ai(agent, model):
    from pydantic_ai import Agent

    await agent.will_call()
    assert (await Agent(model, tools=[agent.get_weather]).run(QUESTION)).output == ANSWER


@pytest.mark.parametrize("api", ["default", "chat"])
async def test_openai_agents(agent, api):
    import agents
    import openai

    model = "smol" if api == "default" else agents.OpenAIChatCompletionsModel("smol", openai.AsyncOpenAI())
    await agent.will_call()
    assistant = agents.Agent(name="Assistant", model=model, tools=[agents.function_tool(agent.get_weather)])
    result = agents.Runner.run_streamed(assistant, QUESTION)
    _ = [event async for event in result.stream_events()]
    assert result.final_output == ANSWER


async def test_instructor(agent):
    import instructor
    import openai
    import pydantic

    class Place(pydantic.BaseModel):
        city: str

    await agent.will_call("Place")
    client, messages = instructor.from_openai(openai.AsyncOpenAI()), [{"role": "user", "content": QUESTION}]
    assert (await client.create(model="smol", messages=messages, response_model=Place, max_retries=0)).city == CITY
    await agent.has_moved()
