"""Runs in the runner, outside the agent's pod."""


def correct(task, output):
    return float(output.strip().rstrip(".").casefold() == task["reward_model"]["ground_truth"].casefold())


def submitted(task, output, rollout):
    """Gives a model that solves nothing yet a first thing to learn: to finish with the tool."""
    calls = (rollout.messages[-1].get("tool_calls") or []) if rollout.messages else []
    return any(call["function"]["name"] == "submit" for call in calls)
