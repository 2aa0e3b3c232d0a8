"""`helm test`: every model must answer through the routers' Service. A pool at zero has to scale up first."""

import json
import os
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import yaml

keys = os.environ.get("API_KEYS", "").replace(",", " ").split()
if file := os.environ.get("TENANTS_FILE"):
    for tenant in (yaml.safe_load(Path(file).read_bytes()) or {}).get("tenants") or ():
        keys += [each["key"] if isinstance(each, dict) else each for each in tenant.get("api_keys") or ()]
headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {keys[0]}"} if keys else {})
# What a model is for is not known until its first worker has run. It answers the wrong kinds of call with 400.
CALLS = {
    "completions": ({"prompt": "Once upon a time", "max_tokens": 8}, lambda got: repr(got["choices"][0]["text"])),
    "embeddings": ({"input": "Once upon a time"}, lambda got: f"with {len(got['data'][0]['embedding'])} dimensions"),
    "rerank": ({"query": "Once", "documents": ["upon a time"]}, lambda got: got["results"][0]["relevance_score"]),
}


def ask(model):
    failures = []
    for path, (fields, summary) in CALLS.items():
        request = Request(f"{os.environ['BASE_URL']}/{path}", json.dumps({"model": model} | fields).encode(), headers)
        try:
            with build_opener(ProxyHandler({})).open(request) as response:
                return summary(json.load(response))
        except HTTPError as error:
            failures.append(f"{model} failed at {path} with status {error.code}: {error.read().decode()}")
            if error.code != 400:
                break
    sys.exit("\n".join(failures))


for model in os.environ["MODELS"].split(","):
    print(f"{model} answered {ask(model)}", flush=True)
