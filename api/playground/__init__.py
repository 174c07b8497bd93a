"""A page for trying the model and watching the batch. Its feed is for that page alone."""

import base64
import hashlib
import re
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from stepfuse.actors.supervisor import Runtime
from stepfuse.api.http.errors import JSON


def routes(runtime: Runtime) -> list[Route]:
    html = files(__package__).joinpath("index.html").read_text("utf-8")
    # Even if a model's text did reach the page as markup, it could run and load nothing.
    policy = "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'"
    for kind, text in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        policy += f"; {kind}-src 'sha256-{digest}'"

    async def page(_: Request) -> Response:
        return HTMLResponse(html, headers={"content-security-policy": policy})

    async def forwards(request: Request) -> Response:
        after = request.query_params.get("after", "")
        seen, batch = int(after) if re.fullmatch("[0-9]{1,15}", after) else 0, runtime.batch
        recent = batch.metrics.recent
        seen *= bool(recent) and seen <= recent[-1][0]  # the page outlived a restart
        return JSON({"forwards": [each for each in recent if each[0] > seen], "load": batch.stats})

    return [Route("/", page), Route("/playground/forwards", forwards)]
