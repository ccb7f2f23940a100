"""Chat, a stream, a typed answer and a tool call with the `openai` package. Only the address is Baton's.

baton serve
python examples/openai_client.py [URL]
"""

import os
import sys
from typing import Literal

import openai
import pydantic


class Weather(pydantic.BaseModel):
    """Look up today's weather in a city."""

    city: Literal["Oslo", "Paris", "Tokyo"]


url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = openai.OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("BATON_API_KEY", "none"))
settings = {"model": client.models.list().data[0].id, "temperature": 0, "max_completion_tokens": 64}

question = [{"role": "user", "content": "What is the capital of France?"}]
for chunk in client.chat.completions.create(messages=question, stream=True, **settings):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()

print(
    repr(
        client.chat.completions.parse(messages=question, response_format=Weather, **settings).choices[0].message.parsed
    )
)

messages = [{"role": "user", "content": "What is the weather in Tokyo?"}]
tools = [openai.pydantic_function_tool(Weather)]
reply = client.chat.completions.create(
    messages=messages, tools=tools, tool_choice="required", parallel_tool_calls=False, **settings
)
(call,) = reply.choices[0].message.tool_calls
print(call.function.name, call.function.arguments)

messages += [reply.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 21 degrees."}]
print(client.chat.completions.create(messages=messages, **settings).choices[0].message.content)
