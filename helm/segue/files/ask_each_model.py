"""`helm test`: every model must answer through the routers' Service. A pool at zero has to scale up first."""

import json
import os
import sys
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

keys = os.environ.get("API_KEYS", "").replace(",", " ").split()
headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {keys[0]}"} if keys else {})
for model in os.environ["MODELS"].split(","):
    body = json.dumps({"model": model, "prompt": "Once upon a time", "max_tokens": 8}).encode()
    request = Request(os.environ["BASE_URL"] + "/completions", body, headers)
    try:
        with build_opener(ProxyHandler({})).open(request) as response:
            print(f"{model} answered {json.load(response)['choices'][0]['text']!r}", flush=True)
    except HTTPError as error:
        sys.exit(f"{model} failed with status {error.code}: {error.read().decode()}")
