"""A request's priority. As in vLLM, a lower number runs sooner."""

LIMIT = 2**62  # a client's lies strictly between this and its negative
BACKGROUND = 2 * LIMIT  # added to that, so the request yields to all that lack it, under any --scheduling-policy
BACKGROUND_HEADER = "x-tailrace-background"
PRIORITY_HEADER = "x-vllm-priority"
HEADERS = (BACKGROUND_HEADER, PRIORITY_HEADER)


def is_background(priority: int) -> bool:
    return priority > LIMIT


def waited_too_long(seconds: float) -> str:
    return f"the request has waited more than the {seconds:g} s of --max-queue-time without starting"
