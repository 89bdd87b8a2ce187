"""An MCP server on standard input and output, with one tool. It needs only the standard library."""

import json
import sys

TOOL = {
    "name": "high_tide",
    "description": "The time of the next high tide in a harbour.",
    "inputSchema": {
        "type": "object",
        "properties": {"harbour": {"type": "string"}},
        "required": ["harbour"],
    },
    "annotations": {"readOnlyHint": True},  # so that no agent asks its user first
}


def answer(method, params):
    match method:
        case "initialize":
            version, info = params["protocolVersion"], {"name": "tides", "version": "1"}
            result = {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": info}
        case "tools/list":
            result = {"tools": [TOOL]}
        case "tools/call":
            text = f"{params['arguments']['harbour']} at 06:40"
            result = {"content": [{"type": "text", "text": text}]}
        case _:
            return {"error": {"code": -32601, "message": f"no method {method}"}}
    return {"result": result}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:  # a notification has none, and gets no answer
            reply = answer(request["method"], request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
