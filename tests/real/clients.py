"""Makes calls with the official openai and anthropic clients, for the tests in tests/it/real.

Each line of standard input is a `Call` as JSON, and each line of output its `Answer`.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass

import anthropic
import openai
from openai.types import CompletionUsage
from openai.types.chat import ChatCompletionMessageParam

TIMEOUT_SECONDS = 120


@dataclass
class Call:
    url: str
    model: str
    api: str
    # For chat, the turns of user and assistant by turns. For completions, a list of prompts.
    prompts: list[str]
    stream: bool
    max_tokens: int
    n: int


@dataclass
class Answer:
    texts: list[str]
    prompt_tokens: int
    cached_tokens: int = 0


def openai_client(call: Call) -> openai.OpenAI:
    return openai.OpenAI(
        base_url=f"{call.url}/v1", api_key="none", max_retries=0, timeout=TIMEOUT_SECONDS
    )


def gather(pieces: Iterable[tuple[int, str | None]], usage: CompletionUsage | None) -> Answer:
    """Joins the pieces of each choice. A gap in their indexes gives an empty text."""
    if usage is None:
        raise ValueError("the reply has no usage")
    texts: dict[int, str] = defaultdict(str)
    for index, piece in pieces:
        texts[index] += piece or ""
    details = usage.prompt_tokens_details
    cached = details.cached_tokens if details else None
    return Answer([texts[index] for index in range(len(texts))], usage.prompt_tokens, cached or 0)


def chat(call: Call) -> Answer:
    messages: list[ChatCompletionMessageParam] = []
    for turn, text in enumerate(call.prompts):
        if turn % 2 == 0:
            messages.append({"role": "user", "content": text})
        else:
            messages.append({"role": "assistant", "content": text})
    create = openai_client(call).chat.completions.create
    if not call.stream:
        reply = create(
            model=call.model,
            messages=messages,
            max_completion_tokens=call.max_tokens,
            n=call.n,
            temperature=0,
        )
        return gather(((c.index, c.message.content) for c in reply.choices), reply.usage)
    chunks = list(
        create(
            model=call.model,
            messages=messages,
            max_completion_tokens=call.max_tokens,
            n=call.n,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        )
    )
    pieces = ((c.index, c.delta.content) for chunk in chunks for c in chunk.choices)
    return gather(pieces, chunks[-1].usage)


def completions(call: Call) -> Answer:
    prompt = call.prompts if len(call.prompts) > 1 else call.prompts[0]
    create = openai_client(call).completions.create
    if call.stream:
        chunks = list(
            create(
                model=call.model,
                prompt=prompt,
                max_tokens=call.max_tokens,
                n=call.n,
                temperature=0,
                stream=True,
                stream_options={"include_usage": True},
            )
        )
    else:
        chunks = [
            create(
                model=call.model, prompt=prompt, max_tokens=call.max_tokens, n=call.n, temperature=0
            )
        ]
    return gather(((c.index, c.text) for chunk in chunks for c in chunk.choices), chunks[-1].usage)


def responses(call: Call) -> Answer:
    create = openai_client(call).responses.create
    model, prompt, limit = call.model, call.prompts[0], call.max_tokens
    if call.stream:
        events = list(
            create(model=model, input=prompt, max_output_tokens=limit, temperature=0, stream=True)
        )
        text = "".join(e.delta for e in events if e.type == "response.output_text.delta")
        last = events[-1]
        if last.type != "response.completed" and last.type != "response.incomplete":
            raise ValueError(f"the stream ended with {last.type}")
        reply = last.response
    else:
        reply = create(model=model, input=prompt, max_output_tokens=limit, temperature=0)
        text = reply.output_text
    if reply.usage is None:
        raise ValueError("the reply has no usage")
    return Answer([text], reply.usage.input_tokens)


def messages(call: Call) -> Answer:
    client = anthropic.Anthropic(
        base_url=call.url, api_key="none", max_retries=0, timeout=TIMEOUT_SECONDS
    )
    turns: list[anthropic.types.MessageParam] = [{"role": "user", "content": call.prompts[0]}]
    greedy = {"temperature": 0}
    if call.stream:
        with client.messages.stream(
            model=call.model, messages=turns, max_tokens=call.max_tokens, extra_body=greedy
        ) as stream:
            final = stream.get_final_message()
        text = "".join(block.text for block in final.content if block.type == "text")
        return Answer([text], final.usage.input_tokens)
    reply = client.messages.create(
        model=call.model, messages=turns, max_tokens=call.max_tokens, extra_body=greedy
    )
    text = "".join(block.text for block in reply.content if block.type == "text")
    return Answer([text], reply.usage.input_tokens)


APIS: dict[str, Callable[[Call], Answer]] = {
    api.__name__: api for api in (chat, completions, responses, messages)
}

if __name__ == "__main__":
    for line in sys.stdin:
        asked = Call(**json.loads(line))
        print(json.dumps(asdict(APIS[asked.api](asked))), flush=True)
