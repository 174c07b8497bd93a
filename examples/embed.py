"""stepfuse inside an asyncio application: python examples/embed.py [MODEL or FILE.toml]"""

import asyncio
import sys
from typing import Literal

import httpx
import msgspec
from starlette.applications import Starlette

import stepfuse


class Verdict(msgspec.Struct):
    sentiment: Literal["positive", "negative"]


def ask(question: str, grammar: type | None = None) -> stepfuse.Request:
    messages = [{"role": "user", "content": question}]
    return stepfuse.Request(messages=messages, max_tokens=48, temperature=0, grammar=grammar)


async def main(source: str) -> None:
    async with stepfuse.Runtime.open(source) as runtime:
        # Concurrent requests share forwards, with or without a grammar.
        free, typed = await asyncio.gather(
            runtime.generate(ask("What is the capital of France?")),
            runtime.generate(ask("Rate this review: 'A wonderful film.'", Verdict)),
        )
        print(free.text)
        print(typed.parsed)

        # Leaving the block, or cancelling the task, ends the request and frees its row.
        async with runtime.stream(ask("Describe a harbour in one sentence.")) as events:
            async for event in events:
                print(event.text if isinstance(event, stepfuse.Delta) else "\n", end="", flush=True)

        # The HTTP API mounts in your own app. Serve that on this event loop.
        app = Starlette()
        app.mount("/llm", stepfuse.create_app(runtime))
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            print("/llm/health:", (await client.get("http://app/llm/health")).status_code)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"))
