"""Replies that can be guessed ahead: edits, schemas and MTP heads. All are greedy."""

import difflib
import json

import jsonschema

from benchmarks.client import RunFailed
from benchmarks.inputs import hybrid, smol_360m
from benchmarks.workload import Metric, elapsed, message, throughput, workload
from benchmarks.workloads.decoding import essays

FUNCTION = '''def summarize_orders(orders, tax_rate, discount_codes):
    """Return the totals for each customer, with the largest first."""
    totals = {}
    skipped = []
    for order in orders:
        if order.get("status") == "cancelled":
            skipped.append(order["id"])
            continue
        amount = sum(line["price"] * line["quantity"] for line in order["lines"])
        code = order.get("discount_code")
        if code in discount_codes:
            amount -= amount * discount_codes[code]
        if order.get("country") not in ("US", "CA"):
            amount += order.get("shipping_fee", 12.5)
        amount = round(amount * (1 + tax_rate), 2)
        customer = order["customer"].strip().lower()
        totals[customer] = totals.get(customer, 0) + amount
    ranking = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    if skipped:
        print(f"Skipped {len(skipped)} cancelled orders: {skipped}")
    return [{"customer": name, "total": total} for name, total in ranking]
'''

FIELDS = {
    "customer_full_name": {"type": "string", "maxLength": 40},
    "customer_age_in_years": {"type": "integer", "minimum": 0, "maximum": 120},
    "city_of_residence": {"type": "string", "maxLength": 40},
    "subscription_plan_tier": {"enum": ["free", "standard", "premium"]},
    "has_accepted_marketing_emails": {"type": "boolean"},
}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": list(FIELDS),
    "additionalProperties": False,
}
CUSTOMERS = (
    "Maria Lopez, 34, lives in Madrid, pays for premium and wants our emails.",
    "Tom Becker is 58 and from Hamburg. He is on the free plan and declined emails.",
)


@workload(
    smol_360m,
    "-c 8192 -np 4 -t 2",
    Metric("decode time", "s", goal=2.5, tuned_goal=1),
    tuned=["--spec-default", "--spec-type ngram-simple"],
)
def reprint(server):
    """The model prints a Python function again with a parameter renamed. Its reply is begun for
    it with the new signature, since a model this small otherwise forgets the rename. The next 256
    tokens must be the renamed function. Timed from the first token to the last.
    """
    task = "Repeat this code exactly, but rename discount_codes to coupons."
    signature, body = FUNCTION.replace("discount_codes", "coupons").split("\n", 1)
    messages = [
        message("user", f"```python\n{FUNCTION}```\n\n{task}"),
        message("assistant", f"```python\n{signature}"),
    ]
    reply = server.chat({"messages": messages, "temperature": 0, "max_tokens": 256})
    likeness = difflib.SequenceMatcher(None, reply.text, body, autojunk=False).ratio()
    if likeness < 0.9 or "coupons[code]" not in reply.text:
        raise RunFailed(f"the reply is not the renamed function: {reply.text!r}")
    return [reply.ended - reply.first_token]


@workload(
    smol_360m,
    "-c 8192 -np 4 -t 2",
    Metric("time per object", "s", goal=1.7),
    tuned=["--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 8"],
    equal_output=False,
)
def schema(server):
    """Two short texts, one after the other, each become a JSON object of five long keys, which
    must validate. Timed from request to last byte. The servers' grammars allow different
    whitespace, so they may generate different numbers of tokens for the same object.
    """
    shape = {"type": "json_schema", "json_schema": {"name": "customer", "schema": SCHEMA}}
    options = {"response_format": shape, "temperature": 0, "max_tokens": 200}
    prompts = [message("user", f"Give this customer as JSON: {text}") for text in CUSTOMERS]
    replies = [server.chat({"messages": [prompt], **options}) for prompt in prompts]
    for reply in replies:
        try:
            jsonschema.validate(json.loads(reply.text), SCHEMA)
        except (ValueError, jsonschema.ValidationError) as error:
            raise RunFailed(f"the reply does not fit the schema: {reply.text!r}") from error
    return [elapsed(replies) / len(replies)]


@workload(
    hybrid,
    "-c 8192 -np 4 -t 1 --spec-type draft-mtp --spec-draft-n-max 3",
    Metric("one stream", "tokens/s", goal=1),
    Metric("four streams", "tokens/s", goal=1),
    Metric("drafts accepted", "%", goal=0.95),
    tuned=["-kvu", "--no-spec-draft-backend-sampling"],
    rounds=5,
)
def mtp(server):
    """Both servers draft with the MTP head: one stream of 384 tokens, then four at once."""
    requests = essays(384, temperature=0)
    alone = server.chat(requests[0] | {"messages": [message("user", "Tell a story.")]})
    together = server.together(requests)
    if not (drafted := server.total("draft_n")):
        raise RunFailed("nothing was drafted")
    accepted = 100 * server.total("draft_n_accepted") / drafted
    return throughput([alone]), throughput(together), accepted
