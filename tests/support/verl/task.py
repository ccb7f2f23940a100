"""A reward and a tool for verl to train with."""

from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse


def compute_score(solution_str, **_):
    """Reward vowels, so that the rollouts of one prompt differ in their rewards."""
    return sum(map(solution_str.count, "aeiou")) / max(1, len(solution_str))


class Weather(BaseTool):
    """Its second result in a rollout is the one after which the scripted agent model stops asking."""

    async def execute(self, instance_id, parameters, agent_data, **_):
        is_second = any(message["role"] == "tool" for message in agent_data.messages)
        return ToolResponse(text=f"{parameters['city']}: {'last rain' if is_second else 'rain'}"), 0.0, {}
